"""What makes a copy of a config fit for a trial of a few steps.

It writes to a scratch folder only, resumes nothing, pushes nothing to the Hub, reports to no
tracker and evaluates nothing. Each table follows the framework's own arguments and their checks.
"""

import re
from pathlib import Path

from msgspec import Struct, field

from perfmodel.readers.config_keys import Keys, is_on

_SCRATCH = "{scratch}"
_NEVER = 10**9  # steps
# More than are measured. The Trainer goes round a small data set until it has made them.
_MOST_STEPS = 20
_TRACKERS = "(wandb|mlflow|comet|swanlab|trackio|tensorboard|neptune|otel_metrics)"


class _Trial(Struct, frozen=True):
    always: Keys = field(default_factory=dict)
    removed: str = ""  # patterns of keys
    changed: Keys = field(default_factory=dict)  # by pattern, where the file has the key


_TRAINER_REMOVED = rf"""resume_from_checkpoint push_\w*hub\w* hub_(?!token)\w+ logging_dir
do_(eval|predict) eval(uation)?_(steps|on_start) load_best_model_at_end predict_with_generate
early_stopping_\w+ enable_jit_checkpoint {_TRACKERS}_\w+ use_{_TRACKERS} env\.WANDB_MODE"""
_TRAINER_ALWAYS = {"output_dir": _SCRATCH, "save_strategy": "no", "max_steps": _MOST_STEPS}
_NO_EVALUATION = {"eval(uation)?_strategy": "no"}
_TRAINER = _Trial(
    {**_TRAINER_ALWAYS, "report_to": "none"},
    f"{_TRAINER_REMOVED} callbacks benchmarks",
    _NO_EVALUATION,
)
_SWIFT_REMOVED = """(cached_)?val_dataset split_dataset_ratio eval_use_evalscope early_stop_interval
use_flash_ckpt create_checkpoint_symlink"""
_TRIALS = {
    "trl": _TRAINER,
    "trainer": _TRAINER,
    "llama-factory": _Trial(
        _TRAINER.always,
        f"{_TRAINER_REMOVED} eval_dataset val_size plot_loss",
        {**_NO_EVALUATION, "ray_storage_path": _SCRATCH},
    ),
    "llama-factory-v1": _Trial(
        {"output_dir": _SCRATCH, "max_steps": _MOST_STEPS},
        "resume_from_checkpoint save_(steps|epochs) eval_dataset",
    ),
    "axolotl": _Trial(
        {**_TRAINER_ALWAYS, "dataset_prepared_path": f"{_SCRATCH}-prepared"},
        rf"""{_TRAINER_REMOVED} auto_resume_from_checkpoints save_(steps|first_step) val_set_size
        (saves|evals)_per_epoch test_datasets do_\w+_eval dynamic_checkpoint profiler_steps""",
        _NO_EVALUATION,
    ),
    "swift": _Trial(_TRAINER.always, f"{_TRAINER_REMOVED} {_SWIFT_REMOVED}", _NO_EVALUATION),
    "swift-megatron": _Trial(
        {"output_dir": _SCRATCH, "train_iters": _MOST_STEPS, "finetune": True},
        rf"{_SWIFT_REMOVED} {_TRACKERS}_\w+ report_to num_train_epochs max_epochs eval_iters",
        {"save": _SCRATCH, "save_(steps|interval)": _NEVER, "save_strategy": "steps"},
    ),
    "torchtune": _Trial(
        {
            "output_dir": _SCRATCH,
            "resume_from_checkpoint": False,
            "metric_logger": {
                "_component_": "torchtune.training.metric_logging.DiskLogger",
                "log_dir": _SCRATCH,
            },
        },
        r"(run_val|save)_every_n_steps dataset_val checkpointer\.(recipe|adapter)_checkpoint",
        {r"\w*checkpointer\.output_dir": _SCRATCH, r"profiler\.enabled": False},
    ),
    "torchtitan": _Trial(
        {"job.dump_folder": _SCRATCH},
        r"job\.save_config_file comm\.save_traces_folder",
        {r"(checkpoint|metrics|profiling|validation)\.enable\w*": False},
    ),
    "nanotron": _Trial(
        {},
        r"checkpoints\.resume_checkpoint_path s3_upload lighteval profiler general\.benchmark\w+",
        {
            r"checkpoints\.checkpoints_path": _SCRATCH,
            r"checkpoints\.checkpoint_interval": _NEVER,
            r"checkpoints\.save_(initial|final)_state": False,
            r"tokens\.val_check_interval": -1,
        },
    ),
    "litgpt": _Trial(
        {"out_dir": _SCRATCH, "logger_name": "csv"},
        "resume",
        {r"eval\.interval|train\.save_interval": _NEVER, r"eval\.\w+_validation": False},
    ),
    "verl": _Trial(
        {
            "trainer.default_local_dir": _SCRATCH,
            "trainer.resume_mode": "disable",
            "trainer.logger": ["console"],
            "trainer.val_before_train": False,
            "trainer.total_training_steps": _MOST_STEPS,
            **dict.fromkeys(("trainer.save_freq", "trainer.test_freq"), -1),
            **dict.fromkeys(("trainer.default_hdfs_dir", "trainer.rollout_data_dir")),
        },
        r"trainer\.resume_from_path global_profiler\.steps \S+\.rollout\.trace\.backend",
    ),
    "megatron": _Trial(
        {},
        rf"""load {_TRACKERS}_(project|exp_name|entity|save_dir|dir) config_logger_dir replication
        non_persistent_\w+ save_retain_interval exit_(on_missing_checkpoint|signal_handler)
        full_validation profile""",
        {"save": _SCRATCH, "(persistent_)?save_interval": _NEVER, "eval_iters": 0},
    ),
}
# With these, Megatron's --load gives the model to start from, and with --finetune nothing more.
_LOADS_WEIGHTS = ("finetune", "use_checkpoint_args", "moe_use_upcycling")
# DeepSpeed's monitors, in its own file or inside another.
_MONITORS = r"(.*[. ])?(wandb|tensorboard|comet|csv_monitor)\.enabled"


def trial_keys(format_name: str, values: Keys, scratch: Path) -> Keys:
    """The keys to write into files that hold `values`. None means that the key goes."""
    trial = _TRIALS.get(format_name, _Trial())
    keys = dict(trial.always)
    for key, value in values.items():
        if any(re.fullmatch(pattern, key) for pattern in trial.removed.split()):
            keys |= {} if value is None or value is False else {key: None}
        for pattern, new in {**trial.changed, _MONITORS: False}.items():
            if re.fullmatch(pattern, key):
                keys[key] = new
    if format_name == "llama-factory" and values.get("dataset") and values.get("tokenized_path"):
        keys["tokenized_path"] = None  # it would be saved at this length, for the real run to load
    if format_name == "swift-megatron" and "save" in values:  # its name before 4.0
        del keys["output_dir"]
    if format_name == "megatron":
        keys["eval_iters"] = 0
        if "load" in keys and any(is_on(values.get(key)) for key in _LOADS_WEIGHTS):
            del keys["load"]
            keys["finetune"] = True
    return {key: _placed(value, scratch) for key, value in keys.items()}


def trial_environment(scratch: Path) -> dict[str, str]:
    """For trackers that a script starts by itself, as nanotron does W&B."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_DIR": str(scratch.parent),
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(scratch),
        "CLEARML_OFFLINE_MODE": "1",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}-mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "AXOLOTL_DO_NOT_TRACK": "1",
    }


def _placed(value: object, scratch: Path) -> object:
    if isinstance(value, dict):
        return {key: _placed(item, scratch) for key, item in value.items()}
    return value.replace(_SCRATCH, str(scratch)) if isinstance(value, str) else value
