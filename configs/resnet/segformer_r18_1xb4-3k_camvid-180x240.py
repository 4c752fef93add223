# SegFormer's decoder on an ImageNet ResNet-18. Needs the `timm` extra, and downloads the backbone.
_base_ = "../segformer/segformer_mit-b0_1xb4-3k_camvid-180x240.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="TIMMBackbone",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        # The revision of those weights. Change or remove this line with `model_name`.
        pretrained_cfg_overlay=dict(hf_hub_id="timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        out_indices=(1, 2, 3, 4),
    ),
    decode_head=dict(in_channels=[64, 128, 256, 512]),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"backbone": dict(lr_mult=0.1)}))
