# The stock model, which OpenMMLab's published checkpoint fits. It is here for `mmseg-vbll fit`.
_base_ = "../_base_/cityscapes_1024x1024_160k.py"

model = dict(decode_head=dict(loss_decode=dict(type="CrossEntropyLoss")))
