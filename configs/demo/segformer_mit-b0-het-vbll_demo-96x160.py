# `mmseg-vbll demo` fills in the data's folder, its classes and the number of steps.
_base_ = ["../_base_/segformer_mit-b0.py", "../_base_/runtime.py"]

model = dict(
    type="UncertaintyEncoderDecoder",
    config_version=1,
    data_preprocessor=dict(size=(96, 160)),
    decode_head=dict(type="HetVBLLSegformerHead", num_classes=7, loss_decode=dict(type="KnowlesMinkaBoundLoss")),
)

test_pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="PackSegInputs")]
train_pipeline = [*test_pipeline[:2], dict(type="RandomFlip", prob=0.5), test_pipeline[2]]
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="BaseSegDataset",
        img_suffix=".png",
        data_prefix=dict(img_path="images/train", seg_map_path="masks/train"),
        pipeline=train_pipeline,
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="BaseSegDataset",
        img_suffix=".png",
        data_prefix=dict(img_path="images/test", seg_map_path="masks/test"),
        pipeline=test_pipeline,
    ),
)
val_cfg = val_evaluator = None
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook"))

tta_model = dict(type="UncertaintyTTAModel")
tta_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)],
            [dict(type="LoadAnnotations")],
            [dict(type="PackSegInputs")],
        ],
    ),
]

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={".log_": dict(lr_mult=10.0)}),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, begin=0, end=20, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=0, by_epoch=False),
]
train_cfg = dict(type="SafeIterBasedTrainLoop")
randomness = dict(seed=0)
