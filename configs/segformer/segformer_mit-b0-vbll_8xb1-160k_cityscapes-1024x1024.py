_base_ = "../_base_/cityscapes_1024x1024_160k.py"

# The priors are those of the paper's appendix E.3.
model = dict(
    type="UncertaintyEncoderDecoder",
    config_version=1,
    decode_head=dict(
        type="VBLLSegformerHead",
        prior_scale=1.0,
        wishart_scale=10.0,
        loss_decode=dict(type="JensenBoundLoss"),
    ),
)
tta_model = dict(type="UncertaintyTTAModel")
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook"))
