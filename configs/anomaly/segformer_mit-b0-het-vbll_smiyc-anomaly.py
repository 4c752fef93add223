# Scores a model's maps on SegmentMeIfYouCan's anomaly track. For another model, name its config in `_base_`.
_base_ = "../segformer/segformer_mit-b0-het-vbll_8xb1-160k_cityscapes-1024x1024.py"

# Choose the scale at which the model saw such scenes in training.
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(2048, 1024), keep_ratio=True),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
test_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="SegmentMeIfYouCanDataset",
        data_root="data/dataset_AnomalyTrack",
        pipeline=test_pipeline,
    )
)
test_evaluator = dict(_delete_=True, type="UncertaintyMetric", anomaly_masks=True)
# The hook would draw the model's labels with the dataset's two classes. Use `predict` for pictures.
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook", test_images=0))
