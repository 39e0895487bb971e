"""The rows of the benchmark's tables."""

from ouidecay_jax.experiments.analysis import published
from ouidecay_jax.experiments.benchmarks.command_cost import CommandCost
from ouidecay_jax.experiments.benchmarks.step_cost import StepCost


def build_time_row(name: str, cost: StepCost) -> dict[str, str]:
    compiling = cost.compile_seconds
    paper = published.TABLE_4.get(name)
    return {
        "case": name,
        "baseline, ms": f"{1000 * cost.baseline_seconds:.4g}",
        "mean step": str(cost.mean_step),
        "control": str(cost.control),
        "refresh step": str(cost.refresh_step or ""),
        "measuring steps": str(cost.window_step or ""),
        "published refresh step": f"{1 + paper / 100:.4f}" if paper else "",
        "compile, s: baseline, control, ours": ", ".join(
            f"{compiling[which]:.1f}" for which in ("baseline", "control", "adaptive")
        ),
    }


def build_count_row(name: str, cost: StepCost) -> dict[str, str]:
    adaptive, baseline = cost.adaptive, cost.baseline
    return {
        "case": name,
        "operations": f"{adaptive.flops / baseline.flops:.4f}",
        "bytes": f"{adaptive.bytes / baseline.bytes:.4f}",
        "scratch": f"{adaptive.scratch / baseline.scratch:.3f}",
        "scratch allowed": f"{1.01 + cost.sample_bytes / baseline.scratch:.3f}",
        "peak": f"{adaptive.peak / baseline.peak:.3f}",
        "kernels": f"{baseline.kernels} {adaptive.kernels - baseline.kernels:+}",
        "collectives": f"{baseline.collectives} {adaptive.collectives - baseline.collectives:+}",
        "host transfers": f"{adaptive.host_transfers - baseline.host_transfers:+}",
    }


def build_command_row(name: str, cost: CommandCost) -> dict[str, str]:
    return {
        "case": name,
        "seconds": f"{cost.seconds:.3g}",
        "baseline": cost.against,
        "ratio": str(cost.ratio),
        "control": str(cost.control),
    }
