# Trains only the last layer, on the features of the trained stock model.
_base_ = "./segformer_mit-b0-het-vbll_1xb4-3k_camvid-180x240.py"

load_from = "work_dirs/segformer_mit-b0_1xb4-3k_camvid-180x240/iter_3000.pth"
model = dict(freeze_features=True)
find_unused_parameters = True

param_scheduler = [dict(type="PolyLR", power=1.0, eta_min=0.0, begin=0, end=1000, by_epoch=False)]
train_cfg = dict(max_iters=1000)
