"""TensorFlow, Keras and JAX, which keep a pool."""

from tests.casebook.case import Case

FOLDS = """
for fold in range(12):
    {remedy}
    model = keras.Sequential([
        keras.Input((16384,)), keras.layers.Dense(16384, kernel_initializer="ones")])"""

CASES = [
    Case(
        name="healthy-keras",
        framework="tensorflow",
        cells="""
import keras
layer = keras.layers.Dense(8192, kernel_initializer="ones")
model = keras.Sequential([keras.Input((8192,)), layer])
model.compile("adam", "mse")
model.optimizer.build(model.trainable_variables)""",
        cause=None,
        rows={"model": ("weights", 256), "model.optimizer": ("optimizer", 512)},
    ),
    Case(
        name="keras-models-in-a-loop",
        after="keras-team/keras#2102",
        framework="tensorflow",
        cells="import keras\n# %%" + FOLDS.replace("{remedy}", ""),
        cause="library",
        says=("clear_session()", "each pass"),
        retry=FOLDS,
        keeps="fold == 11",
    ),
    Case(
        name="a-toy-program-has-the-whole-gpu",
        after="jupyter/notebook#2201",
        framework="tensorflow",
        neighbour="toy = tf.fill([1024], 1.0)",
        cells="result = gpu(2000)",
        cause="others",
        says=("neighbour.ipynb", "pool", "%gpumem growth on"),
        frees=5000,
        may_lose=True,
    ),
    Case(
        name="tensorflow-asks-for-too-much",
        framework="tensorflow",
        cells="result = gpu(9000)",
        cause="too-large",
        retry="result = gpu(900)",
    ),
    Case(
        name="tensorflow-under-a-limit",
        framework="tensorflow",
        first="%gpumem limit 1GB",
        cells="result = gpu(2000)",
        cause="own-limit",
        may_lose=True,
    ),
    Case(
        name="healthy-jax",
        framework="jax",
        cells="params = {'w': gpu(100), 'b': gpu(10)}\nleaves = jax.tree.leaves(params)",
        cause=None,
        rows={"params[...]": (None, 110)},
    ),
    Case(
        name="an-import-takes-three-quarters",
        after="flatironinstitute/nemos#208",
        framework="jax",
        files={"library.py": "import jax, numpy\nTABLE = jax.device_put(numpy.zeros(8))"},
        neighbour="import library",
        cells="result = gpu(2500)",
        cause="others",
        says=("neighbour.ipynb", "pool", "%gpumem growth on"),
        frees=4000,
        may_lose=True,
    ),
    Case(
        name="jax-stops-at-its-share",
        after="patrick-kidger/equinox#737",
        framework="jax",
        first="%env XLA_PYTHON_CLIENT_MEM_FRACTION=0.1",
        cells="result = gpu(1000)",
        cause="own-pool",
        says=("own share",),
        may_lose=True,
    ),
    Case(
        name="jax-keeps-each-steps-result",
        framework="jax",
        first="%gpumem limit 1GB",
        cells="history = []\n# %%\nfor _ in range(20): history.append(gpu(64))",
        cause="accumulating",
        says=("history", "RAM"),
        retry="for _ in range(20): history.append(numpy.array(gpu(64)))",
        intact="len(history) > 10",
    ),
]
