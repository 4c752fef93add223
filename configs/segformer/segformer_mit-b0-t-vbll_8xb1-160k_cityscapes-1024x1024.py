_base_ = "../_base_/cityscapes_1024x1024_160k.py"

# The paper has no t-VBLL run on Cityscapes. These are its CIFAR priors.
model = dict(
    type="UncertaintyEncoderDecoder",
    config_version=1,
    decode_head=dict(
        type="TVBLLSegformerHead",
        prior_scale=1.0,
        wishart_scale=10.0,
        loss_decode=dict(type="KnowlesMinkaBoundLoss"),
    ),
)
tta_model = dict(type="UncertaintyTTAModel")
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook"))
