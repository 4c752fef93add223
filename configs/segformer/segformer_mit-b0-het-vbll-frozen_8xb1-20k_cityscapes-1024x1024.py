# Trains only the last layer, on the features of OpenMMLab's trained SegFormer-B0.
_base_ = "./segformer_mit-b0-het-vbll_8xb1-160k_cityscapes-1024x1024.py"

load_from = (
    "https://download.openmmlab.com/mmsegmentation/v0.5/segformer/segformer_mit-b0_8x1_1024x1024_160k_cityscapes/"
    "segformer_mit-b0_8x1_1024x1024_160k_cityscapes_20211208_101857-e7f88502.pth"
)
model = dict(freeze_features=True, backbone=dict(init_cfg=None))
find_unused_parameters = True

param_scheduler = [dict(type="PolyLR", power=1.0, eta_min=0.0, begin=0, end=20000, by_epoch=False)]
train_cfg = dict(max_iters=20000, val_interval=4000)
default_hooks = dict(checkpoint=dict(interval=4000))
