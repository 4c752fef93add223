"""The exported graph on one 1024×1024 image, which is one window, from its bytes to its labels and maps."""

from collections.abc import Iterator
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.inference.model import LoadedModel
from speed.measuring import Row, in_turns
from speed.subjects import Subjects

_SIZE = (1024, 1024)


def onnx_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    if subjects.device != "cpu":
        return
    # The other parts need no `onnx` extra.
    import onnxruntime

    from mmseg_vbll.apis.exporting.onnx_graph import onnx_graph

    ours, stock = subjects.model(19), subjects.model(19, bayesian=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    cfg = Config(dict(model={}, test_pipeline=[dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]))
    graph = onnx_graph(LoadedModel(ours, cfg, {})).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    image, batch = dict(image=subjects.picture(*_SIZE)[None]), subjects.batch(1, *_SIZE, 19)

    @torch.no_grad()
    def in_torch(model: Any, **settings: Any) -> Any:
        return model.predict(**model.data_preprocessor(batch), **settings)[0]

    works = dict(
        graph=lambda: session.run(None, image),
        ours=lambda: in_torch(ours, keep_logits=False),
        stock=lambda: in_torch(stock),
    )
    times = in_turns(works, rounds)
    agreeing = (works["graph"]()[0] == works["ours"]().pred_sem_seg.data.numpy()).mean()
    if agreeing < 0.999:
        raise RuntimeError(f"Only {agreeing:.1%} of the graph's labels are torch's, so the times compare nothing.")
    work = f"onnxruntime {onnxruntime.__version__}, labels and all maps of 1024×1024"
    yield work, times["graph"], "stock mmseg, labels only", times["stock"], "s"
    yield "The same", times["graph"], "our path in torch", times["ours"], "s"
