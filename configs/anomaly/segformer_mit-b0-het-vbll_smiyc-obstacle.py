_base_ = "./segformer_mit-b0-het-vbll_smiyc-anomaly.py"

test_dataloader = dict(dataset=dict(data_root="data/dataset_ObstacleTrack"))
