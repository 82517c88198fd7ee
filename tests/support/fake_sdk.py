"""A `popart` and a `popdist` over the simulator, which keep the SDK's rules about engine caches and MPI."""

POPART = """
import os, time
from pathlib import Path

class Cached:
    # As PopART does, it trusts any file in the cache, and writes one in place.
    def __init__(self, kind, **arguments):
        self.session = __getattr__(kind)(**arguments)
        self.engine = Path(arguments["userOptions"].cachePath, "1234.popef")

    def __getattr__(self, name):
        return getattr(self.session, name)

    def prepareDevice(self, loadEngine=True):
        if not self.engine.exists():
            with open("compiled", "a") as log:
                print(self.engine.parent.name, file=log)
            self.engine.parent.mkdir(parents=True, exist_ok=True)
            self.engine.write_text("half")
            time.sleep(0.2)
            self.engine.write_text("half and half")
        assert self.engine.read_text() == "half and half", "the engine is cut short"
        self.session.prepareDevice(loadEngine)

def InferenceSession(**arguments):
    return Cached("InferenceSession", **arguments)

def TrainingSession(**arguments):
    return Cached("TrainingSession", **arguments)

def __getattr__(name):
    from ipu.sim import popart
    return getattr(popart, name)
"""
POPDIST = """
import atexit, os, sys
import mpi4py
mpi4py.rc.initialize = mpi4py.rc.finalize = False
from mpi4py import MPI

def init():
    MPI.Init_thread()
    atexit.register(finalize)

def finalize():
    assert sys.modules["ipu.instances"].current()._ended, "MPI is finalised before the instance has left"
    MPI.Finalize()
    open(f"finalised {os.environ['OMPI_COMM_WORLD_RANK']}", "w").close()

def getDeviceId(count):
    assert MPI.Is_initialized(), "popdist is not initialised"
    return 0

def execute_on_instances(indices, function):
    if MPI.COMM_WORLD.rank in indices:
        function()

isBackendInitialized = MPI.Is_initialized
def checkNumIpusPerReplica(count): return count == 1
"""
# What poprun gives each instance.
POPRUN = """
import os
os.environ.update(
    POPDIST_NUM_TOTAL_REPLICAS=os.environ["OMPI_COMM_WORLD_SIZE"],
    POPDIST_NUM_LOCAL_REPLICAS="1",
    POPDIST_REPLICA_INDEX_OFFSET=os.environ["OMPI_COMM_WORLD_RANK"],
)
"""


def enabled(folder):
    """Write the modules, and return the variables that enable them."""
    (folder / "popdist").mkdir()
    (folder / "popart.py").write_text(POPART)
    (folder / "popdist/__init__.py").write_text(POPDIST)
    (folder / "popdist/popart.py").write_text("from ipu.sim.popdist.popart import configureSessionOptions")
    return {"POPLAR_SDK_ENABLED": str(folder), "PYTHONPATH": str(folder), "POPART_CACHE_DIR": str(folder / "engines")}
