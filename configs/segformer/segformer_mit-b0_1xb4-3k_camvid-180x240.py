# The stock model that the Bayesian CamVid configs build on. It starts from random weights.
_base_ = ["../_base_/segformer_mit-b0.py", "../_base_/camvid_180x240.py", "../_base_/runtime.py"]

model = dict(
    data_preprocessor=dict(size=(180, 240)),
    decode_head=dict(num_classes=11, loss_decode=dict(type="CrossEntropyLoss")),
)

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={"norm": dict(decay_mult=0.0)}),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=100, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, begin=100, end=3000, by_epoch=False),
]
train_cfg = dict(type="SafeIterBasedTrainLoop", max_iters=3000, val_interval=1000)
default_hooks = dict(checkpoint=dict(interval=500))
randomness = dict(seed=0)
