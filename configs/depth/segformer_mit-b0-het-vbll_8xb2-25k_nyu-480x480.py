# NYU Depth v2 in mmseg's layout, in metres. This config has not been trained: its schedule is a starting point.
_base_ = ["../_base_/segformer_mit-b0.py", "../_base_/runtime.py"]

_pretrained = "https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/mit_b0_20220624-7e0fe6dd.pth"
model = dict(
    type="UncertaintyDepthEstimator",
    config_version=1,
    data_preprocessor=dict(size=(480, 480), seg_pad_val=0),
    # The head would learn the scatter of dropped paths, dropout and batch statistics as noise in the depth.
    backbone=dict(drop_path_rate=0.0, init_cfg=dict(type="Pretrained", checkpoint=_pretrained)),
    decode_head=dict(
        type="VBLLDepthHead",
        variant="het-vbll",
        min_depth=0.001,
        max_depth=10.0,
        dropout_ratio=0,
        norm_cfg=dict(type="GN", num_groups=4),
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadDepthAnnotation", depth_rescale_factor=1e-3),
    dict(type="RandomCrop", crop_size=(480, 480)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadDepthAnnotation", depth_rescale_factor=1e-3),
    dict(type="PackSegInputs"),
]
train_dataloader, val_dataloader = (
    dict(
        batch_size=batch_size,
        num_workers=4,
        persistent_workers=True,
        sampler=dict(type=sampler, shuffle=split == "train"),
        dataset=dict(
            type="NYUDataset",
            data_root="data/nyu/",
            data_prefix=dict(img_path=f"images/{split}", depth_map_path=f"annotations/{split}"),
            pipeline=pipeline,
        ),
    )
    for split, batch_size, sampler, pipeline in [
        ("train", 2, "InfiniteSampler", train_pipeline),
        ("test", 1, "DefaultSampler", test_pipeline),
    ]
)
test_dataloader = val_dataloader
val_evaluator = dict(
    _delete_=True, type="DepthMetric", min_depth_eval=0.001, max_depth_eval=10.0, crop_type="nyu_crop"
)
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=6e-5, betas=(0.9, 0.999), weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=10.0), norm=dict(decay_mult=0.0))),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, begin=0, end=1500, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=1500, end=25000, by_epoch=False),
]
train_cfg = dict(type="SafeIterBasedTrainLoop", max_iters=25000, val_interval=2500)
default_hooks = dict(checkpoint=dict(interval=2500), uncertainty=dict(type="UncertaintyMapHook"))
randomness = dict(seed=0)
