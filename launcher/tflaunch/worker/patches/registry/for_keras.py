"""The patches of Keras 3, and those of TensorFlow that serve its step."""

from functools import partial

import keras
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from tflaunch.wire import keras_saving
from tflaunch.worker.checkpoint import blueprints, constructors
from tflaunch.worker.checks import undoing
from tflaunch.worker.core.runtime import run
from tflaunch.worker.identity import weights
from tflaunch.worker.loops import tape_loops, traced_loops
from tflaunch.worker.patches import calls, one_strategy, writers
from tflaunch.worker.patches.exact import (
    batch_norm,
    element_order,
    fresh_draws,
    gradients,
    layer_calls,
    lookups,
    losses,
    metrics,
    plain_variables,
    random_draws,
)
from tflaunch.worker.patches.exact.random_draws import STAND_INS, STATEFUL
from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.step import compiling, draw_counts, inputs, row_wise, single_trace


def _base_of_model(module: str) -> str:
    """The class that a module gives to `keras.Model`. Its name differs between versions."""
    return f"{module}:" + next((cls.__name__ for cls in keras.Model.__mro__ if cls.__module__ == module), "Trainer")


_BACKEND = "keras.src.backend.tensorflow.trainer"
_TRAINER = _base_of_model(_BACKEND)
_OPS = "tensorflow.python.ops"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
_SAVING, _H5 = "keras.src.saving.saving_lib", "keras.src.legacy.saving.legacy_h5_format"
_VARIABLE = f"{_OPS}.resource_variable_ops"
_WRITES = [name for name in vars(BaseResourceVariable) if name.startswith(("assign", "scatter_", "batch_scatter"))]
_STATELESS = ("random_uniform_v2", "random_uniform_int_v2", "random_normal_v2", "truncated_normal_v2")

_hidden = partial(Patch, why="under the strategy Keras crashes in `fit`, and halves a loss that is called directly")
_alone = partial(Patch, why="it must give all results in order, and work when one rank alone calls it")
_shard = partial(
    Patch, why="a dataset forgets the call that made it", when=lambda: run.settings.training.input == "shard"
)
_undone = partial(Patch, replacement=undoing.note_write, why="a rehearsal must put back whatever a step writes")
_plain = partial(Patch, why="in a strategy's scope, reads and writes of variables are collectives, which crash or hang")
_turn = partial(Patch, why="the backward pass reaches lookups in one order eagerly, and in another in a trace")
_joined = partial(Patch, how="overrides", why="Keras would clip, accumulate and check for overflow before joining")
_metric = partial(Patch, how="overrides", why="with its own rows' metrics, each worker's callbacks would decide apart")
_draw = partial(Patch, why="with one seed, every worker would draw the same values for different rows")
_repeat = partial(Patch, why="the check must get the same values each time, and leave the op's own state alone")
_fresh = partial(Patch, why="under the run's seed, a dataset would draw the same augmentation in every epoch")
_order = partial(Patch, replacement=element_order.in_order, why="out of order, each worker would batch other rows")
_looped = partial(Patch, why="nothing else shows where a step of the script's own loop begins and ends")
_once = partial(Patch, why="all workers would write at once, which tears the file or fails on HDF5's lock")

PATCHES: Table = {
    "calls": [
        _hidden(f"{_TRAINER}.__init__", calls.init),
        _hidden(f"{_TRAINER}.distribute_strategy", property(one_strategy.of_model), how="set"),
        Patch(f"{_TRAINER}.fit", calls.fit, why="it is shared out, checkpointed and resumed"),
        Patch(f"{_TRAINER}.train_on_batch", calls.train_on_batch, why="it is shared out"),
        Patch(f"{_TRAINER}.evaluate", calls.evaluate, why="it is shared out among the workers that call it"),
        Patch(f"{_TRAINER}.predict", calls.predict, why="it is shared out among the workers that call it"),
        _alone(f"{_TRAINER}.test_on_batch,predict_on_batch", calls.alone),
        Patch(f"{_TRAINER}._make_function", calls.make_function, why="the step must run on this worker's rows"),
        Patch("keras:Model._get_metrics_result_or_logs", calls.epoch_logs, why="a resumed epoch may have no step left"),
        Patch(
            f"{_BACKEND}:TFEpochIterator.__init__", calls.make_iterator, why="a fit reads ahead, and skips on resuming"
        ),
        Patch("keras:callbacks.CallbackList.on_train_begin", calls.begin_training, why="a fit acts between callbacks"),
        Patch("keras:metrics.Metric.add_variable", single_trace.add_metric_variable, why="it would cost a trace"),
    ],
    "sharding": [
        *(_shard(f"tensorflow:data.Dataset.{name}", partial(inputs.note_step, name)) for name in inputs.STEPS),
        _shard("tensorflow:data.TFRecordDataset.__init__", inputs.note_reader),
        _shard("tensorflow:data.TextLineDataset.__init__", inputs.note_reader),
        _shard("tensorflow:data.FixedLengthRecordDataset.__init__", inputs.note_reader),
    ],
    "own_rows": [
        Patch(
            "keras.src.layers.preprocessing.image_preprocessing.base_image_preprocessing_layer"
            ":BaseImagePreprocessingLayer.call",
            row_wise.note_layer,
            why="a worker can augment its own rows of a batch alone, if the layer treats each image by itself",
        ),
    ],
    "rehearsals": [
        _undone(f"{_VARIABLE}:BaseResourceVariable.{','.join(_WRITES)}"),
        _undone(f"{_VARIABLE}:ResourceVariable.assign,assign_add,assign_sub"),
        _undone("tensorflow:random.Generator.skip"),
    ],
    "plain_variables": [
        _plain("keras.src.backend:Variable._initialize", plain_variables.initialize),
        _plain("keras.src.backend.tensorflow.optimizer:TFOptimizer.__init__", plain_variables.outside_scope),
        _plain("keras:optimizers.Optimizer.add_variable_from_reference", plain_variables.outside_scope),
        # Not on Model: `load_model` leaves a model uncompiled if it takes its `compile` for a custom one.
        _plain(f"{_base_of_model('keras.src.trainers.trainer')}.compile", plain_variables.outside_scope),
        Patch("keras:layers.Layer._maybe_build", plain_variables.build, why="a build is not cut, and is not undone"),
        Patch("keras:optimizers.Optimizer.add_variable", plain_variables.add_slot, why="a rehearsal drops it again"),
    ],
    "lookups": [  # before the gradients are joined
        _turn(f"{_OPS}.gen_array_ops:gather_v2,gather_nd", lookups.note_turn),
        _turn(f"{_OPS}.gen_resource_variable_ops:resource_gather,resource_gather_nd", lookups.note_turn),
        _turn("tensorflow.python.framework.registry:Registry.lookup", lookups.pass_on_turn),
        Patch(
            "tensorflow.python.eager.backprop_util:AggregateIndexedSlicesGradients",
            lookups.note_parts,
            why="it lays the slices of a table's lookups end to end, and they must be told apart",
        ),
        Patch("tensorflow:GradientTape.gradient", lookups.note_gradients, why="it knows whose table the slices are"),
    ],
    "gradients": [
        _joined("keras.src.optimizers.base_optimizer:BaseOptimizer.apply", gradients.apply),
        _joined("keras.src.optimizers.base_optimizer:BaseOptimizer.apply_gradients", gradients.apply_gradients),
        Patch("tensorflow:GradientTape.gradient", gradients.gradient, why="a custom step may clip or mix them by hand"),
        Patch(
            f"{_FUNCTIONS}.function_context:make_function_context",
            gradients.key_traces_by_cut,
            why="a trace made inside a step holds that step's sizes and collectives, so no other may reuse it",
        ),
    ],
    "compiling": [
        Patch(
            f"{_FUNCTIONS}.atomic_function:from_func_graph",
            compiling.mark,
            why="a `jit_scope` does not reach into a nested function, branch or loop, and cannot see what an op is given",
        ),
        Patch(
            "tensorflow.python.eager.context:FunctionCallOptions.as_attrs",
            compiling.call_options,
            why="one function cannot be given options of its own for the rewriting of its graph",
        ),
    ],
    "layer_calls": [
        Patch("keras:layers.Layer.__call__", layer_calls.call, why="where the step is not cut, the calls in it are"),
    ],
    "plain_loops": [  # after the gradients, which it has joined
        _looped("tensorflow:GradientTape.__enter__", tape_loops.enter_tape),
        _looped("tensorflow:GradientTape.__exit__", tape_loops.leave_tape),
        _looped("tensorflow:GradientTape.gradient", tape_loops.gradient),
        _looped(f"{_FUNCTIONS}.polymorphic_function:Function.__call__", traced_loops.call_function),
        _looped(f"{_FUNCTIONS}.tracing_compilation:_create_concrete_function", traced_loops.trace_function),
    ],
    "losses": [
        Patch("keras:layers.Layer.add_loss", losses.add, why="it is computed from this worker's rows"),
        Patch("keras.src.losses.loss:reduce_weighted_values", losses.reduce, why="it knows only this worker's rows"),
        Patch("keras:losses.Loss.__call__", losses.call, why="some losses reduce the batch themselves"),
        Patch("keras.src.trainers.compile_utils:CompileLoss.call", losses.call_compiled, why="it sums what is left"),
        Patch("tensorflow:nn.compute_average_loss", losses.average_over_given_size, why="given a size, it is a sum"),
    ],
    "metrics": [
        _metric("keras:metrics.Metric.update_state", metrics.update_state),
        _metric("keras:metrics.Metric.result", metrics.result),
        _metric("keras:metrics.Metric.reset_state", metrics.reset_state),
    ],
    "batch_norm": [
        Patch("keras:layers.BatchNormalization._moments", batch_norm.moments, why="it sees only its own rows"),
    ],
    "activity": [
        Patch("keras:layers.Layer.add_loss", losses.add_activity, why="a sum before 3.14", when=losses.sums_activity),
    ],
    "random_draws": [
        *(_draw(f"{_OPS}.gen_random_ops:{op}", partial(random_draws.draw_stateful, op)) for op in STATEFUL),
        *(
            _draw(f"{_OPS}.gen_stateless_random_ops_v2:stateless_{op}", random_draws.draw_stateless)
            for op in _STATELESS
        ),
        _draw(f"{_OPS}.gen_stateless_random_ops_v2:stateless_random_gamma_v3", random_draws.draw),
        _draw(f"{_OPS}.gen_stateless_random_ops:stateless_random_binomial,stateless_random_poisson", random_draws.draw),
        _draw(f"{_OPS}.gen_stateless_random_ops:stateless_multinomial", random_draws.choose_stateless),
        *(_repeat(f"{_OPS}.gen_random_ops:{op}", partial(random_draws.repeat_in_rehearsal, op)) for op in STAND_INS),
        _draw(f"{_OPS}.gen_random_ops:multinomial", random_draws.choose),
        _draw("tensorflow:random.Generator._prepare_key_counter", random_draws.advance_generator),
        Patch(
            "tensorflow.python.eager.context:Context._set_global_seed,clear_kernel_cache",
            draw_counts.clear_kernels,
            why="the counters that stand for those of stateful ops must begin again with theirs",
        ),
    ],
    "fresh_draws": [
        _fresh("tensorflow.python.eager.context:set_global_seed", fresh_draws.note_seed),
        *(_fresh(f"{_OPS}.gen_random_ops:{op}", partial(fresh_draws.draw, op)) for op in STATEFUL),
        _fresh("tensorflow.python.data.ops.iterator_ops:OwnedIterator._create_iterator", fresh_draws.begin_pass),
    ],
    "element_order": [
        _order(f"{_OPS}.gen_dataset_ops:parallel_map_dataset_v2,parallel_interleave_dataset_v4,parallel_batch_dataset"),
        _order(f"{_OPS}.gen_experimental_dataset_ops:legacy_parallel_interleave_dataset_v2,parse_example_dataset_v2"),
        Patch(
            f"{_OPS}.gen_dataset_ops:interleave_dataset,parallel_interleave_dataset_v4",
            element_order.fix_cycle_length,
            why="the order follows the cycle length, which follows the cores, and a worker has others than one process",
        ),
    ],
    "results": [
        Patch(
            f"keras:{cls}.__new__",
            keras_saving.note_recipe,
            why="a function may return a model that has no get_config",
            when=lambda: run.paths.call.exists(),
        )
        for cls in ("Layer", "Model")
    ],
    "writers": [
        Patch("keras.src.backend:Variable._initialize", weights.note_first_value, why="loaded weights identify a call"),
        _once(f"{_SAVING}:save_model,save_weights_only", partial(writers.save, False)),
        Patch(f"{_SAVING}:_save_state", blueprints.note_visit, why="`export` must know where a layer is in the file"),
        Patch("keras:Model.__new__", constructors.note_arguments, why="Keras forgets them, and `export` needs them"),
        _once(f"{_H5}:save_model_to_hdf5", partial(writers.save, False)),
        _once("keras:Model.export", partial(writers.save, True)),
        _once("tensorflow:saved_model.save", writers.save_saved_model),
        _once("keras:callbacks.CSVLogger.on_train_begin", writers.open_csv),
    ],
}
