"""What regraft relies on in Keras beyond its public API. Run this first on a new release of Keras."""

import ast
import functools
import re
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from numpy.testing import assert_allclose, assert_array_equal

import regraft
from regraft.backend import backend
from regraft.model import internals
from regraft.model.describe import own_attributes

pytestmark = pytest.mark.core
on_tensorflow = pytest.mark.skipif(backend.name != "tensorflow", reason="only TensorFlow has strategies")

SOURCE, INTERNALS = Path(regraft.__file__).parent, Path(internals.__file__)
RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))
X = np.array([[1, 2], [3, -1]], "float32")

NEWER_THAN_THE_OLDEST = {"_compiled_trainable_state", "_quantization_report", "_quantized_weight"}
NEWER_THAN_THE_OLDEST |= {"_optimizer_map", "_inner_optimizers"}  # Of a MultiOptimizer.
ONLY_SPELT_ALIKE = {
    "": {"_asdict", "_fields"},  # Of a named tuple.
    "backend": {"_inputs", "_modules", "_self_unconditional_dependency_names"},  # TensorFlow's and PyTorch's.
    "cli": {"_build"},  # JupyterLab's.
    "editor_widget": {"_model", "_kernel"},  # Traits.
    "marimo_comm": {"_handler"},  # The widget's.
    "repair": {"_initializer", "_regularizer", "_constraint"},  # The ends of the names of settings.
    "read": {"_layer_checkpoint_dependencies", "_metrics", "_compile_metrics", "_loss_tracker"},  # Groups in old files.
}
"""By the package or module in which they mean something else."""


@functools.cache
def private_attributes_of_keras():
    text = "".join(path.read_text("utf-8") for path in Path(keras.__file__).parent.glob("src/**/*.py"))
    return set(re.findall(r'(?:\.|def |")(_[a-z]\w*)', text))


def underscored_names(source):
    """The private names that code takes from others: imports from `keras.src`, attributes, keywords and strings."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    endings = [part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]]
    endings += [node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)]
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix"):
            endings += ast.walk(node.args[0])
    for node in nodes:
        match node:
            case ast.ImportFrom(module=str(module)) if module.startswith("keras."):
                yield from (f"{module}.{each.name}" for each in node.names)
            case ast.Import():
                yield from (each.name for each in node.names)
            case ast.Attribute(value=ast.Name(id="keras"), attr="src"):
                yield "keras.src"
            case ast.Attribute(value=ast.Name(id="self" | "other" | "twin"), attr=name) if name in own:
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.Constant(value=str(name)) if node not in endings:
                yield name


def private_keras_names(source):
    names = set(underscored_names(source))
    return {name for name in names if name.startswith("keras.src") or name in private_attributes_of_keras()}


def chain(*parts, optimizer="adam"):
    model = keras.Sequential([keras.Input((2,)), *(parts or [layers.Dense(3)])])
    model.compile(optimizer, "mse", run_eagerly=backend.name == "tensorflow")
    return model


def ids(things):
    return list(map(id, things))


def test_no_other_module_uses_a_private_name_of_keras():
    found = {}
    for path in set(SOURCE.rglob("*.py")) - {INTERNALS}:
        places = ("", *path.relative_to(SOURCE).with_suffix("").parts)
        allowed = {name for place in places for name in ONLY_SPELT_ALIKE.get(place, ())}
        if names := private_keras_names(path.read_text("utf-8")) - allowed:
            found[str(path.relative_to(SOURCE))] = names
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "from keras.src.utils import tracking",
        "import keras.src.ops",
        "keras.src.ops.add",
        "layer._inbound_nodes",
        "self._model.fit()",
        'getattr(layer, "_tracker")',
        "vars(variable).update(_value=None)",
        'name.startswith("keras.src.ops.")',
    ],
)
def test_the_scan_finds_each_way_to_spell_one(line):
    assert private_keras_names(line)


def test_no_module_outside_the_backends_asks_which_one_it_is_on():
    asks = re.compile(r'\.backend\(\)|backend\.name (==|!=|in|not in) ["(]|sys\.modules.{1,6}"(tensorflow|jax|torch)')
    others = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "backend"]
    assert [path.name for path in others if asks.search(path.read_text("utf-8"))] == []


def test_keras_has_each_private_name():
    used = {name for name in underscored_names(INTERNALS.read_text("utf-8")) if re.fullmatch(r"_[a-z]\w*", name)}
    stems = tuple(internals.SUBCLASS_PREFIXES)
    missing = used - private_attributes_of_keras() - set(stems)
    assert missing <= (NEWER_THAN_THE_OLDEST if RELEASE < (3, 16) else set())
    assert [stem for stem in stems if not any(name.startswith(stem) for name in vars(chain()))] == []


def test_configs_name_the_modules():
    x = keras.Input((2,))
    config = keras.saving.serialize_keras_object(model := keras.Model(x, keras.activations.relu(x + x)))
    assert type(model) is internals.Functional and config["module"] == internals.FUNCTIONAL_MODULE
    _, add, relu = (entry["module"] for entry in config["config"]["layers"])
    assert add.startswith(internals.OPS_PACKAGE) and relu.startswith(internals.ACTIVATIONS_PACKAGE)
    assert "ThresholdedReLU" in vars(sys.modules[internals.LEGACY_LAYERS_MODULE])
    assert "Reduction" in vars(sys.modules[internals.LEGACY_LOSSES_MODULE])
    is_swapped = type(optimizers.Adam()).__module__.startswith(internals.TORCH_OPTIMIZERS_PACKAGE)
    assert is_swapped == (backend.name == "torch")
    assert internals.exported_as(layers.Dense) == "keras.layers.Dense" and internals.exported_as(chain) is None


def test_a_thread_has_custom_objects_names_and_a_seed_generator():
    with keras.saving.custom_object_scope({"chain": chain}):
        with internals.own_thread_state():
            assert not internals.scoped_objects()
        assert internals.scoped_objects() == {"chain": chain}
    layers.Identity()
    count = int(layers.Identity().name.removeprefix("identity_")) + 1
    with internals.own_name_counts():
        assert layers.Identity().name == "identity"
    assert internals.name_counts()["identity"] == count

    def two_draws(between):
        keras.utils.set_random_seed(0)
        first = float(keras.random.normal(()))
        with internals.own_seed_generator():
            between()
        return first, float(keras.random.normal(()))

    assert two_draws(lambda: keras.random.normal(())) == two_draws(internals.make_seed_generator)


def test_a_variable_can_be_made_without_a_value_and_given_one_later():
    found, ones = [], keras.initializers.Ones()
    with internals.collecting_variables(found), keras.StatelessScope(initialize_variables=False):
        variable = keras.Variable(ones, (2,), "float32", autocast=False)
    with keras.StatelessScope():
        pass
    assert ids(found) == [id(variable)] and not internals.has_value(variable)
    assert internals.initializer_of(variable) is ones and not internals.autocasts(variable)
    assert internals.shape_and_dtype(variable) == ((2,), "float32")
    internals.allocate(variable)
    assert_array_equal(variable.numpy(), [1, 1])
    internals.store_value(variable, internals.held_value(keras.Variable([2.0, 3.0])))
    assert_array_equal(variable.numpy(), [2, 3])
    internals.drop_value(variable, keras.initializers.Zeros())
    internals.allocate(variable)
    internals.set_path(variable, "some/where")
    assert variable.numpy().tolist() == [0, 0] and variable.path == "some/where"


def test_a_layer_lists_its_own_parts():
    norm, dropout = layers.BatchNormalization(), layers.Dropout(0.5)
    inner = keras.Sequential([norm, dropout])
    model = chain(inner)
    assert internals.sublayers(model)[1:] == [inner]
    assert {model, inner, norm, dropout} < {*internals.layers_within(model)}
    assert ids(internals.own_variables(norm)) == ids(norm.weights) and not internals.own_variables(inner)
    assert ids(internals.random_states(dropout)) == [id(dropout.seed_generator.state)]
    internals.set_own_flag(inner, False)
    assert not inner.trainable and norm.trainable
    model.trainable = False
    assert ids(internals.trainable_when_unfrozen(model)) == ids([norm.gamma, norm.beta])
    norm.supports_masking, norm.dtype_policy = "flag", "float16"
    assert vars(norm)[internals.MASKING_ATTRIBUTE] == "flag"
    assert vars(norm)[internals.POLICY_ATTRIBUTE].name == "float16"


def test_a_tracker_decides_what_a_layer_holds():
    layer, dense = keras.Layer(), chain().layers[0]
    tracker = internals.tracker_of(layer)
    layer.a_list, layer.a_dict, layer.a_set = [], {}, set()
    assert isinstance(tracker, internals.Tracker)
    for held in (layer.a_list, layer.a_dict, layer.a_set):
        assert type(held) in (*internals.TRACKED_CONTAINERS, *backend.container_wrappers)
    tracker.add_to_store("layers", dense)
    assert ids(layer.weights) == ids(dense.weights) and tracker.stored_ids["layers"] == {id(dense)}
    lists = [vars(layer)[name] for name in internals.PART_LISTS]
    assert set(ids(lists)) < set(ids(internals.tracked_parts(layer).values()))
    tracker.untrack(dense)
    assert not layer.weights
    internals.tracker_of(dense).unlock()
    assert id(dense.add_weight((1,))) in ids(dense.weights)


def test_calls_are_recorded_on_layers_tensors_and_models():
    x, dense = keras.Input((2,)), layers.Dense(2)
    dense(x)
    model = keras.Model(x, y := dense(x))
    _, call = internals.calls_of(dense)
    assert internals.calls_in(model, dense) == [call] and internals.origin_of(y) == (dense, call, 0)
    assert (type(call), type(call.arguments)) == internals.CALL_RECORDS
    assert call.arguments.keras_tensors[0] is x and call.outputs[0] is y
    assert internals.operation_of(y) is dense and internals.operation_of(keras.KerasTensor((1,))) is None

    internals.forget_calls(dense, vars(dense))
    assert not internals.calls_of(dense)
    internals.register_calls(model)
    assert internals.calls_in(model, dense) == [call] and dense.output is y
    assert_array_equal(keras.Model.from_config(model.get_config()).output.shape, y.shape)
    assert internals.calls_in(keras.Sequential([x, dense]), dense) == internals.calls_of(dense)[-1:]


def test_a_model_lists_its_calls_in_order_and_its_class_becomes_functional():
    class Net(keras.Model):
        pass

    x, first, last = keras.Input((2,)), layers.Dense(2), layers.Dense(1)
    model = keras.Model(x, last(first(x)))
    assert [each.operation for each in internals.calls_in_order(model)] == [internals.operation_of(x), first, last]
    internals.make_functional(Net)
    assert issubclass(Net, internals.Functional)


def test_a_layer_has_the_state_that_a_workspace_stores():
    (dense := layers.Dense(2)).build((None, 2))
    dense.enable_lora(1)
    assert vars(dense).keys() >= internals.LAYER_STATE
    assert type(vars(dense)["_auto_config"]) is internals.RecordedArguments


def test_a_mask_travels_on_its_tensor():
    masked = layers.Masking()(np.float32([[[0], [1]]]))
    mask = internals.mask_of(masked)
    assert ops.convert_to_numpy(mask).tolist() == [[False, True]]
    internals.set_mask(tensor := ops.convert_to_tensor([[[8.0], [2.0]]]), mask)
    assert float(layers.GlobalAveragePooling1D()(tensor)[0, 0]) == 2


def test_whether_a_model_overrules_the_training_of_a_call():
    x = keras.Input((100,))
    model = keras.Model(x, layers.Dropout(0.5, seed=0)(x, training=False))
    has_dropped = float(ops.min(model(np.ones((1, 100)), training=True))) == 0
    assert has_dropped == internals.OVERRULES_TRAINING


def test_only_a_subclass_with_keras_constructor_writes_its_graph():
    class Built(keras.Model):
        def __init__(self, units=1):
            super().__init__(x := keras.Input((2,)), layers.Dense(units)(x))

    class Given(keras.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    x = keras.Input((2,))
    for model, expected in ((Built(), False), (Given(x, layers.Dense(1)(x)), True)):
        assert internals.writes_graph_in_config(type(model)) == ("layers" in model.get_config()) == expected


def test_all_that_training_adds_to_a_model_is_known():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    before = set(vars(model))
    assert internals.compilation(model) is None
    model.compile("sgd", "mse", metrics=["mae"])
    first = internals.compilation(model)
    model.compile("sgd", "mae", metrics=["mse"])
    assert internals.compilation(model) is not first and first.config["metrics"] == ["mae"]
    internals.build_for_batch(model, (X, X))
    assert model.optimizer.built and list(model.get_metrics_result()) == ["loss", "mse"]
    model.fit(X, X, validation_data=(X, X), verbose=0)
    model.predict(X, verbose=0)
    assert set(vars(model)) - before <= internals.LATER_ATTRIBUTES and own_attributes(model) == {}
    internals.forget_training(vars(model))
    assert set(vars(model)) <= before and not model.compiled and not model.metrics


def test_a_backup_leaves_its_epoch_on_the_model(tmp_path):
    model, backup = chain(layers.Dense(2)), keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    model.fit(X, X, epochs=2, callbacks=[backup], verbose=0)
    backup.on_train_begin()
    internals.forget_initial_epoch(model)
    assert model.fit(X, X, verbose=0).epoch == [0]
    assert internals.keras_files.exists(internals.keras_files.join(str(tmp_path), "latest.weights.h5"))


@on_tensorflow
def test_a_model_that_counts_as_called_is_exported(tmp_path):
    internals.count_as_called(model := chain())
    model.export(str(tmp_path), verbose=False)
    assert (tmp_path / "saved_model.pb").exists()


def test_the_signature_of_an_export_has_a_nest_of_specs_for_each_argument():
    inputs = {"a": keras.Input((2,), 4, name="a"), "b": keras.Input((2,), dtype="int32", name="b")}
    [specs] = internals.input_signature_of(keras.Model(inputs, layers.Dense(1)(inputs["a"] + inputs["b"])))
    found = {key: (spec.name, spec.shape, spec.dtype) for key, spec in specs.items()}
    assert found == {"a": ("a", (None, 2), "float32"), "b": ("b", (None, 2), "int32")}


@on_tensorflow
def test_models_and_optimizers_note_their_strategy():
    import tensorflow as tf

    strategy = tf.distribute.OneDeviceStrategy("cpu:0")
    with strategy.scope():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    assert internals.strategy_of_model(model) is strategy and internals.strategy_of_model(chain()) is None
    internals.set_model_strategy(model, None)
    assert model.distribute_strategy is tf.distribute.get_strategy()
    internals.set_optimizer_strategy(optimizer := optimizers.SGD(), strategy)
    assert not any(each is tf.distribute.get_strategy() for each in vars(optimizer).values())


def test_a_weights_file_names_sublayers_by_their_attributes(tmp_path):
    chain(layers.Reshape((2, 1)), lstm := layers.LSTM(1)).save_weights(tmp_path / "a.weights.h5")
    names = [name for name, child in internals.saved_children(lstm) if isinstance(child, keras.Layer)]
    with h5py.File(tmp_path / "a.weights.h5") as file:
        assert names == ["cell"] and "layers/lstm/cell/vars/0" in file


def test_an_initializer_knows_whether_it_was_seeded():
    assert internals.is_unseeded(keras.initializers.HeNormal())
    assert not internals.is_unseeded(keras.initializers.HeNormal(1))


def test_a_quantised_kernel_comes_back_as_floats():
    dense = chain().layers[0]
    kernel = dense.kernel.numpy()
    dense.quantize("int8")
    if (floats := internals.dequantized_kernel(dense)) is None:
        assert RELEASE < (3, 16)
    else:
        assert_allclose(ops.convert_to_numpy(floats), kernel, atol=0.01)


def test_losses_and_metrics_wrap_functions():
    loss, metric = keras.losses.BinaryCrossentropy(), keras.metrics.get("mae")
    assert internals.function_arguments(loss)["from_logits"] is False
    internals.set_function_arguments(loss, {"from_logits": True})
    assert float(loss(np.ones((1, 1)), np.zeros((1, 1)))) == pytest.approx(np.log(2))
    wrapper = keras.metrics.MeanMetricWrapper(metric)
    assert internals.wrapped_function(wrapper) is metric
    assert set(internals.WRAPPED_FUNCTION_ATTRIBUTES) < {*vars(wrapper)}
    score = keras.metrics.F1Score()
    assert not internals.has_shaped_totals(score)
    score.update_state(X, X)
    assert internals.has_shaped_totals(score) and set(internals.METRIC_BOOKKEEPING) < set(vars(score))
    labels, output = ops.convert_to_tensor([1]), ops.convert_to_tensor([[0.5, 0.25, 0.25]])
    assert float(internals.loss_value("crossentropy", labels, output, None)) == pytest.approx(np.log(4))


def test_data_is_adapted_as_for_fit():
    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X[index : index + 1], X[index : index + 1]

    adapter = internals.data_adapter(rows := Rows())
    assert adapter.num_batches == 2 and adapter.py_dataset is rows
    assert [x.tolist() for x, _ in adapter.get_numpy_iterator()] == [[[1, 2]], [[3, -1]]]
    assert internals.weights_by_class(np.array([0, 1, 2]), {1: 5.0}).tolist() == [1, 5, 1]


@pytest.mark.parametrize("name", internals.SLOTS_BY_OPTIMIZER)
def test_each_optimizer_has_the_slots_of_its_table(name):
    settings = {"RMSprop": {"momentum": 0.5, "centered": True}, "SGD": {"momentum": 0.5}}.get(name, {})
    settings |= {"amsgrad": True} if name in ("Adam", "AdamW") else {}
    optimizer, kernel = getattr(optimizers, name)(use_ema=True, **settings), keras.Variable(np.ones((2, 3), "float32"))
    optimizer.build([kernel])
    state = list(internals.state_of(optimizer))
    assert sorted(ids(each for _, _, each in state)) == sorted(ids(optimizer.variables[:1] + optimizer.variables[2:]))
    slots = {key: tuple(slot.shape) for weight, key, slot in state if weight is kernel}
    expected = {*internals.SLOTS_BY_OPTIMIZER[name], internals.MOVING_AVERAGE}
    assert set(slots) == expected - ({"_velocity_hats"} if name == "Nadam" else set())
    counters = {key for weight, key, _ in state if weight is None}
    assert counters == {internals.STEP_COUNT, *[internals.NADAM_PRODUCT] * (name == "Nadam")}
    for key in slots.keys() & internals.FACTORED_SLOTS.keys():
        assert slots[key] == tuple(np.delete((2, 3), internals.FACTORED_SLOTS[key]))


def test_an_optimizer_can_be_given_another_rate_and_be_watched():
    weight, seen = keras.Variable([0.0]), []
    optimizer = optimizers.SGD(optimizers.schedules.ExponentialDecay(1.0, 1, 1.0), clipvalue=2.0)
    optimizer.build([weight])
    schedule, rate = internals.rate_of(optimizer), keras.Variable(0.25)

    def update(of_keras, gradients, weights, rate):
        seen.append(float(gradients[0][0]))
        of_keras(gradients, weights, rate)

    with internals.rate_from(optimizer, rate), internals.replacing_update(optimizer, update):
        optimizer.apply([ops.convert_to_tensor([9.0])])
    assert seen == [2] and weight.numpy() == [-0.5] and internals.rate_of(optimizer) is schedule
    internals.track_slot(optimizer, slot := keras.Variable(0.0))
    internals.give_rate_variable(optimizer, rate)
    assert ids(optimizer.variables) == ids([internals.counter_of(optimizer), optimizer.learning_rate, slot])
    assert int(internals.counter_of(optimizer).numpy()) == 1
    assert ids(internals.optimized_weights(optimizer)) == [id(weight)]


def test_an_optimizer_lets_go_of_its_rate_for_a_schedule_and_still_lists_what_it_makes():
    optimizer, schedule = optimizers.SGD(momentum=0.5), optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    internals.give_schedule(optimizer, schedule)
    optimizer.build([keras.Variable([0.0])])
    assert internals.rate_of(optimizer) is schedule
    assert ids(optimizer.variables) == ids([internals.counter_of(optimizer), *optimizer.momentums])


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has no MultiOptimizer.")
def test_a_multi_optimizer_can_be_given_other_routes():
    (kernel, bias), multi = chain().weights, optimizers.MultiOptimizer(None)
    routes = optimizers.OptimizerMap(default := optimizers.SGD(), {".*/bias": (other := optimizers.SGD())})
    internals.give_routes(multi, routes)
    multi.build([kernel, bias])
    assert internals.routes_of(multi) is routes and multi.optimizers == optimizers.MultiOptimizer(routes).optimizers
    assert [ids(internals.optimized_weights(each)) for each in (default, other)] == [[id(kernel)], [id(bias)]]
    assert [key for _, key, _ in internals.state_of(multi)] == [internals.STEP_COUNT]


def test_an_optimizer_tells_what_is_excluded_from_weight_decay():
    optimizer, (kernel, bias) = optimizers.LossScaleOptimizer(optimizers.AdamW()), chain().weights
    assert internals.no_decay_pattern(optimizer) is None and not internals.no_decay_keys(optimizer)
    internals.inner_optimizer(optimizer).exclude_from_weight_decay([bias], ["gamma"])
    assert internals.no_decay_pattern(optimizer) == "gamma"
    assert internals.skips_weight_decay(optimizer, bias) and not internals.skips_weight_decay(optimizer, kernel)
