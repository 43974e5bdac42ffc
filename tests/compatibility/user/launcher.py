"""A launcher that starts nothing, so that a sweep takes no longer than its own bookkeeping."""

from launchers.base import Launcher


class Pretend(Launcher):
    def preview(self):
        return {}

    def run(self):
        config = self.job.config
        print(f"{config.algo.name} would run in {config.output_dir}", flush=True)
        return {"status": "finished", "steps": 1, "metrics": {"eval/reward": config.optim.lr}}
