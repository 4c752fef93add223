# The network sees frames at half resolution. Predictions are scored against the full-size masks.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=(240, 180), ratio_range=(1.0, 1.4), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(180, 240)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(240, 180), keep_ratio=True),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
tta_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(type="Resize", scale_factor=factor, keep_ratio=True) for factor in (0.5, 0.6, 0.7)],
            [dict(type="RandomFlip", prob=prob, direction="horizontal") for prob in (0.0, 1.0)],
            [dict(type="LoadAnnotations")],
            [dict(type="PackSegInputs")],
        ],
    ),
]

train_dataloader, val_dataloader, test_dataloader = (
    dict(
        batch_size=4 if split == "train" else 1,
        num_workers=0,
        sampler=dict(type="InfiniteSampler" if split == "train" else "DefaultSampler", shuffle=split == "train"),
        dataset=dict(
            type="CamVidDataset",
            data_root="data/camvid",
            data_prefix=dict(img_path=split, seg_map_path=f"{split}annot"),
            pipeline=train_pipeline if split == "train" else test_pipeline,
        ),
    )
    for split in ("train", "val", "test")
)
