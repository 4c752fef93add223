_base_ = "./segformer_mit-b0_1xb4-3k_camvid-180x240.py"

model = dict(
    type="UncertaintyEncoderDecoder",
    config_version=1,
    decode_head=dict(
        type="HetVBLLSegformerHead",
        prior_scale=1.0,
        noise_prior_scale=0.01,
        # With so few images, the default makes the prior too strong: it costs about 1 mIoU.
        effective_pixels=10_000,
        loss_decode=dict(type="KnowlesMinkaBoundLoss"),
    ),
)
tta_model = dict(type="UncertaintyTTAModel")
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook"))

# The log variances must change by several units within 3,000 steps.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={".log_": dict(lr_mult=10.0)}))
