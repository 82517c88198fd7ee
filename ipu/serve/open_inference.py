"""The routes of the Open Inference Protocol (KServe v2), and the two that Triton's clients also rely on."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import ipu
from ipu.runtime.open_shapes import Port
from ipu.serve import tensors
from ipu.serve.errors import Refused
from ipu.serve.service import Service
from ipu.serve.tensors import DATATYPES, HEADER_LENGTH, TensorModel
from ipu.serve.web import aside, json_response, read_body, while_connected

VERSION = "1"
_COPYING = 16  # how many bytes are copied in the time that one is written as JSON


class OpenInference:
    def __init__(self, service: Service) -> None:
        self._service = service
        ends = {"/infer": self.infer, "/ready": self.model_ready, "/config": self.config, "": self.metadata}
        self.routes = [  # a name from the model hub has a slash
            Route(f"/v2/models/{{name:path}}{version}{end}", endpoint, methods=["POST" if end == "/infer" else "GET"])
            for end, endpoint in ends.items()
            for version in ("/versions/{version}", "")
        ]
        self.routes += [
            Route("/v2", self.server),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/health", self.ready),
            Route("/v2/repository/index", self.index, methods=["POST"]),
        ]

    def _check(self, request: Request) -> None:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name.endswith("/infer") and name != self._service.name:
            raise Refused("Inference takes a POST.", 405)
        self._service.check_name(name)
        if version != VERSION:
            raise Refused(f"The model {name!r} has no version {version!r}, only {VERSION!r}.", 404)

    async def server(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return json_response({"name": "ipu-deploy", "version": ipu.__version__, "extensions": extensions})

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        self._service.loaded()
        return json_response({"ready": True})

    async def model_ready(self, request: Request) -> Response:
        self._check(request)
        self._service.loaded()
        return json_response({"name": self._service.name, "ready": True})

    async def index(self, request: Request) -> Response:
        state = "READY" if self._service.model else "LOADING"
        return json_response([{"name": self._service.name, "version": VERSION, "state": state}])

    async def metadata(self, request: Request) -> Response:
        def described(name: str, port: Port) -> dict[str, Any]:
            return {"name": name, "datatype": DATATYPES[port.dtype], "shape": tensors.sizes(port)}

        return self._description(request, described, "inputs", "outputs", versions=[VERSION])

    async def config(self, request: Request) -> Response:
        """With a max_batch_size of 0, Triton's clients take the shapes as they stand."""

        def described(name: str, port: Port) -> dict[str, Any]:
            datatype = DATATYPES[port.dtype].replace("BYTES", "STRING")
            return {"name": name, "data_type": f"TYPE_{datatype}", "dims": tensors.sizes(port)}

        return self._description(request, described, "input", "output", max_batch_size=0)

    def _description(self, request: Request, described: Any, inputs: str, outputs: str, **fields: Any) -> Response:
        self._check(request)
        model = self._service.model_as(TensorModel)
        for key, ports in ((inputs, model.inputs), (outputs, model.outputs)):
            fields[key] = [described(*item) for item in ports.items()]
        return json_response({"name": self._service.name, "platform": model.platform, **fields})

    async def infer(self, request: Request) -> Response:
        self._check(request)
        model = self._service.model_as(TensorModel)
        body = await read_body(request, self._service.max_body)
        head, arrays = await aside(len(body), tensors.decode, body, request.headers.get(HEADER_LENGTH))
        binary = head.wanted(model.outputs)
        results = await while_connected(request, model.infer(arrays))
        fields = {"model_name": self._service.name, "model_version": VERSION}
        fields.update({} if head.id is None else {"id": head.id})
        work = sum(results[name].nbytes // (_COPYING if is_binary else 1) for name, is_binary in binary.items())
        return await aside(work, _response, fields, model.outputs, results, binary)


def _response(
    fields: Mapping[str, Any], ports: Mapping[str, Port], results: Mapping[str, np.ndarray], binary: Mapping[str, bool]
) -> Response:
    text, *parts = tensors.encode(fields, {name: ports[name].holding(results[name]) for name in binary}, binary)
    if not parts:
        return Response(text, media_type="application/json")
    return Response(b"".join([text, *parts]), 200, {HEADER_LENGTH: str(len(text))}, "application/octet-stream")
