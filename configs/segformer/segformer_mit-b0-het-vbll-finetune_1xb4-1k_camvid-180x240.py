# Warms up the last layer on the trained stock model, then trains everything at a tenth of the rate.
_base_ = "./segformer_mit-b0-het-vbll-frozen_1xb4-1k_camvid-180x240.py"

model = dict(freeze_features=False, head_warmup_iters=300)
optim_wrapper = dict(
    paramwise_cfg=dict(
        custom_keys={
            # The longest matching key wins, so the backbone's norms are decayed here too.
            "backbone": dict(lr_mult=0.1),
            "decode_head.convs": dict(lr_mult=0.1),
            "decode_head.fusion_conv": dict(lr_mult=0.1),
        }
    )
)
