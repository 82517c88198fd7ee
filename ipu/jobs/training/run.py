"""The training loop."""

from __future__ import annotations

import itertools
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from ipu import builder as bF
from ipu import instances
from ipu.errors import Error
from ipu.infeed import prefetch
from ipu.jobs.model_files import read_weights
from ipu.jobs.training import checkpoints
from ipu.jobs.training.batches import micro_batches, most_objects, open_datasets
from ipu.jobs.training.config import Config
from ipu.jobs.training.evaluation import Validator, evaluate
from ipu.jobs.training.events import EventFile
from ipu.models.faster_rcnn.detector import FasterRcnn
from ipu.models.faster_rcnn.losses import build_losses
from ipu.models.faster_rcnn.network import Network
from ipu.models.faster_rcnn.weights import initial_weights
from ipu.runtime import Device, Session
from ipu.weights.hub import weights_file
from ipu.weights.loading import Weights

_SESSION_WEIGHTS = "weights/"  # in a session's state; a checkpoint holds them as the model


class Run:
    """Trains into `folder`, from its checkpoint if it has one. Every instance of a job does this in step.

    Entering it reads the data and compiles. `say` gets notes for the user, on instance 0 only.
    """

    def __init__(
        self,
        config: Config,
        folder: Path,
        say: Callable[[str], None],
        *,
        device: str = "auto",
        ipus: int | str | None = None,
        replicas: int = 1,
    ) -> None:
        self.config, self.folder = config, folder
        self._job = instances.current()
        self._leads = self._job.index == 0
        self._say = say if self._leads else lambda message: None
        self._replicas = self._job.replicas(replicas)
        self._kind, self._ipus = device, ipus
        self._stack = ExitStack()
        self.ap: dict[str, float] = {}  # of the last evaluation

    def __enter__(self) -> Run:
        with ExitStack() as stack:
            accumulation = self._accumulation()
            if self._leads:
                stack.enter_context(checkpoints.claim(self.folder))
            self._train, self._validation = open_datasets(self.config.data, self.folder)
            weights, state = self._resume()
            self._model = FasterRcnn(weights, self.config.model.settings, self._train.categories)
            self._device = stack.enter_context(Device(self._kind))
            self._session = stack.enter_context(self._compile(accumulation))
            if state:
                self._session.load_state({**self._session.state(), **state})
            # With as many IPUs as training has, the two sessions take turns on one device.
            ipus = self._session.profile()["ipus"] if self._ipus else None
            layout: dict[str, Any] = {"device": self._device, "ipus": ipus, "replicas": self._replicas.local}
            self._validator = stack.enter_context(
                Validator(self._model, precision=self.config.training.precision, **layout)
            )
            if self._leads:
                self._events = EventFile(self.folder / "tensorboard", self.step + 1)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _accumulation(self) -> int:
        training, replicas = self.config.training, self._replicas.total
        accumulation, left = divmod(training.batch, training.micro_batch * replicas)
        stages = 2 * self._ipus - 1 if isinstance(self._ipus, int) else 1
        if left or accumulation < stages:
            raise Error(
                f"training.batch is {training.batch}. It must be a multiple of training.micro_batch x replicas = "
                f"{training.micro_batch} x {replicas}"
                + (f", and {stages} times that to fill a pipeline of {self._ipus} IPUs." if stages > 1 else ".")
            )
        return accumulation

    def _resume(self) -> tuple[Weights, Mapping[str, np.ndarray]]:
        """The weights and the optimizer's state to start from. Sets the run's progress."""
        model, train = self.config.model, self._train
        self._recipe = {
            **self.config.flat(),
            "the starting weights": Path(model.start).name,  # their folder may move
            "the categories": [list(item) for item in train.categories.items()],
            "the number of training pictures": len(train),
        }
        saved = checkpoints.read_checkpoint(self.folder)
        self.step, self._position, recipe = saved.progress if saved else (0, 0, self._recipe)
        if len(set(self._job.allgather(self.step))) > 1:
            raise Error(f"The instances find different checkpoints in {self.folder}. All hosts must share that folder.")
        if saved:
            changes = checkpoints.changes(self.folder, recipe, self._recipe)
            self._say("; ".join([f"Resuming {self.folder} after step {self.step}", *changes]) + ".")
            return saved.weights, saved.state
        sizes = {"channels": model.channels, "hidden": model.hidden, "anchors": len(model.aspect_ratios)}
        start = read_weights(weights_file(model.start))
        return initial_weights(start, **sizes, classes=len(train.categories), seed=self.config.training.seed), {}

    def _compile(self, accumulation: int) -> Session:
        config = self.config
        with bF.Graph() as graph:
            network = Network(self._model.weights, self._model.settings, config.model.train_stages)
            losses = build_losses(network, config.training.micro_batch, most_objects(self._train))
        self._shapes = {name: graph.model.info[name].shape for name in graph.model.inputs}
        return Session(
            graph,
            {"watched": network.watched, "losses": losses},
            device=self._device,
            ipus=self._ipus,
            replicas=self._replicas.local,
            loss=losses["loss"],
            optimizer=bF.optimizers.Accumulator(_optimizer(config), accumulation),
            recompute=config.training.recompute,
            precision=config.training.precision,
        )

    def steps(self) -> Iterator[int]:
        """Train to the end, yielding the number of each step once it is logged, saved and evaluated as due."""
        training, session = self.config.training, self._session
        window: list[Mapping[str, np.ndarray]] = []
        seconds = 0.0
        if self.step >= training.steps:  # it may have been killed after its last checkpoint
            self._save()
            self._evaluate()
        batches = micro_batches(self._train, self.config, self._shapes, self._position)
        with prefetch(batches, depth=session.micro_batches_per_step) as feeds:
            while self.step < training.steps:
                began, rate = time.monotonic(), session.learning_rate
                for result in list(session.stream(itertools.islice(feeds, session.micro_batches_per_step))):
                    self._require_finite({**result["watched"], **result["losses"]}, self.step + 1)
                    window.append(result["losses"])
                self.step, self._position = self.step + 1, self._position + training.batch
                seconds += time.monotonic() - began
                if self._due(training.log_every):
                    self._log(window, seconds, rate)
                    window, seconds = [], 0.0
                if self._due(training.checkpoint_every) or self._due(training.evaluate_every):
                    self._save()
                if self._due(training.evaluate_every):
                    self._evaluate()
                yield self.step

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.training.steps

    def _require_finite(self, tensors: Mapping[str, np.ndarray], step: int) -> None:
        names = [name for name, value in tensors.items() if not np.isfinite(value).all()]
        if names:
            losses = [name for name in names[1:] if name.startswith("loss")]
            raise Error(
                f"Training stopped at step {step}: the first tensor that is not finite is {names[0]}"
                + (f", and it spoils {', '.join(losses)}" if losses else "")
                + ". This step was not saved. In [optimizer], lower learning_rate (in float16, also loss_scaling), "
                "lengthen warmup_steps or set max_norm, and run again."
            )

    def _log(self, window: list[Mapping[str, np.ndarray]], seconds: float, rate: float) -> None:
        sums = self._job.allreduce_sum(np.sum([list(losses.values()) for losses in window], axis=0, dtype=np.float64))
        count = len(window) * self._job.count
        means = dict(zip(window[0], (sums / count).tolist()))
        speed = count * self.config.training.micro_batch / seconds
        self._record("train", {**means, "learning_rate": rate, "pictures_per_second": speed})
        self._say(f"step {self.step}: loss {means['loss']:.4f}, learning rate {rate:.3g}, {speed:.1f} pictures/s")

    def _record(self, group: str, scalars: Mapping[str, float]) -> None:
        if self._leads:
            self._events.add(self.step, group, scalars)

    def _save(self) -> None:
        state, weights = self._session.state(), self._model.weights
        self._require_finite(state, self.step)
        weights.update({name: state.get(_SESSION_WEIGHTS + name, value) for name, value in weights.items()})
        if self._leads:
            rest = {name: value for name, value in state.items() if not name.startswith(_SESSION_WEIGHTS)}
            progress = checkpoints.Progress(self.step, self._position, self._recipe)
            checkpoints.write_checkpoint(self.folder, self._model, rest, progress)
            checkpoints.write_model(self.folder, self._model)

    def _evaluate(self) -> None:
        if self._validation is None:
            return
        self._validator.refresh()
        self.ap = evaluate(self._validator, self._validation)
        self._record("validation", self.ap)
        if self.ap:
            self._say(f"step {self.step}: AP {self.ap['ap']:.3f}, AP50 {self.ap['ap50']:.3f}")


def _optimizer(config: Config) -> Any:
    options = config.optimizer
    if options.name == "egdd":
        return bF.optimizers.EGDD(config.learning_rate, options.momentum, loss_scaling=options.loss_scaling)
    kind = {"sgd": bF.optimizers.SGD, "adam": bF.optimizers.Adam}[options.name]
    shared = {key: getattr(options, key) for key in ("weight_decay", "max_norm", "loss_scaling")}
    return kind(config.learning_rate, options.momentum, **shared)
