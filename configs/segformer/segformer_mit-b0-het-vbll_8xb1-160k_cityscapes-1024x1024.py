_base_ = "../_base_/cityscapes_1024x1024_160k.py"

# The priors are those of the paper's appendix E.3.
model = dict(
    type="UncertaintyEncoderDecoder",
    config_version=1,
    decode_head=dict(
        type="HetVBLLSegformerHead",
        prior_scale=1.0,
        noise_prior_scale=0.01,
        loss_decode=dict(type="KnowlesMinkaBoundLoss"),
    ),
)
tta_model = dict(type="UncertaintyTTAModel")
default_hooks = dict(uncertainty=dict(type="UncertaintyMapHook"))
