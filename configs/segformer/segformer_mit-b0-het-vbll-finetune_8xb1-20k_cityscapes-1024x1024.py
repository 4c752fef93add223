# Warms up the last layer for two epochs (2 × 2,975 images, 8 a step), then trains everything.
_base_ = "./segformer_mit-b0-het-vbll-frozen_8xb1-20k_cityscapes-1024x1024.py"

model = dict(freeze_features=False, head_warmup_iters=750)
