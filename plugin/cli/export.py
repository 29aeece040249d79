"""`recexport export`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import recexport
from recexport.cli import source
from recexport.cli.arguments import FORMAT_OF_SUFFIX
from recexport.cli.console import CommandError, Outcome, step
from recexport.files.records import torch_note

if TYPE_CHECKING:
    from recexport.runtime.program import Program

_TUNING = ("precision", "dense", "device", "max_batch", "max_length")
_TAKES = {
    "compiled": _TUNING,
    "aoti": ("precision", "device"),
    "tensorrt": ("precision", "max_batch", "max_length"),
}


def _tuning(options: argparse.Namespace, format: str) -> dict[str, Any]:
    """The flags of `compile`. Mistakes are refused here, before the model is built."""
    given = {name: value for name in _TUNING if (value := getattr(options, name)) is not None}
    if unused := [f"--{name.replace('_', '-')}" for name in given if name not in _TAKES.get(format, ())]:
        raise CommandError(f"the format {format} takes no {' or '.join(unused)}; --format compiled does")
    if options.precision == "auto" and format != "compiled":
        raise CommandError("--precision auto is for --format compiled")
    if format == "tensorrt" and "max_batch" not in given:
        raise CommandError("the format tensorrt needs --max-batch")
    if format == "tensorrt" and options.verify:
        raise CommandError("plans hold only the dense part: to --verify, use --format compiled --dense tensorrt")
    if (options.precision == "auto") != (options.requests is not None) or (
        options.precision != "auto" and (options.max_error or options.group_by)
    ):
        raise CommandError("--precision auto needs --calibration, and only it takes that, --max-error or --group-by")
    if given:
        from recexport.backends.base import Settings

        Settings(**given)
    return given


def _write_plans(plans: list[bytes], path: Path) -> list[Path]:
    from recexport.files.atomic import replacing

    if not plans:
        raise CommandError("the model has no dense part for TensorRT")
    paths = [path] if len(plans) == 1 else [path.with_suffix(f".{at}{path.suffix}") for at in range(len(plans))]
    for plan, target in zip(plans, paths):
        with replacing(target) as draft:
            draft.write_bytes(plan)
    return paths


def _write(program: "Program", format: str, path: Path, tuning: dict[str, Any]) -> list[Path]:
    if format == "tensorrt":
        with step("Building TensorRT plans"):
            return _write_plans(program.tensorrt_plans(**tuning), path)
    if format in ("portable", "aoti"):
        with step("Lowering to torch's own operators"):
            program = program.portable()
    save = {"torchscript": program.save_torchscript, "onnx": program.save_onnx}.get(format, program.save)
    if format in ("compiled", "aoti"):
        with step("Compiling"):
            save = program.compile(**tuning).save
    with step(f"Writing {path}"):
        save(path)
    return [path]


def run(options: argparse.Namespace) -> Outcome:
    path = Path(options.output)
    format = options.format or FORMAT_OF_SUFFIX.get(path.suffix, "program")
    tuning = _tuning(options, format)
    if path.is_dir() or not path.parent.is_dir():
        raise CommandError(f"{path} is a folder" if path.is_dir() else f"there is no folder {path.parent}")

    given = source.build(options.source)
    with step("Exporting"):
        program = recexport.export(
            *given, expand_sequences=options.expand_sequences, on_bad_id=options.on_bad_id, share_weights=True
        )
    if program is None:
        return Outcome("Rank 0 writes the file.", {"format": format, "files": []})
    if options.requests is not None:
        from recexport.backends.devices import CPU
        from recexport.cli.batches import read_batches  # needs an extra

        batches = read_batches(options, program._schema, CPU)
        tuning |= {"calibration": batches, "max_error": options.max_error}
    sizes = {str(written): written.stat().st_size for written in _write(program, format, path, tuning)}
    text = "\n".join(f"Wrote {name}: {format}, {size / 1e6:,.2f} MB" for name, size in sizes.items())
    if format == "compiled" and (note := torch_note(path)):
        text += f"\nNot wholly native: {note}"
    data = {"format": format, "files": [{"path": name, "bytes": size} for name, size in sizes.items()]}
    if not options.verify:
        return Outcome(text, data)

    from recexport.cli.verify import against_model

    checked = against_model(str(path), given)
    return Outcome(f"{text}\n{checked.text}", data | {"verification": checked.data}, checked.ok)
