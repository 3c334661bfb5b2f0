"""Running trials in workers. A process costs far more than a trial, so each worker takes many."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ggml_flashrt.host.process import python_path
from ggml_flashrt.host.rig import AS_IF_TIMED, Rig, describe_exit
from ggml_flashrt.host.stats import STATS_ON
from kit.trials import TRIAL_MARK, Job, Outcome

HANG_SECONDS = 240
MOST_CRASHES = 3
SWITCHES = STATS_ON | AS_IF_TIMED | {"GGML_FLASHRT_DEBUG": "1", "OPENBLAS_NUM_THREADS": "1"}


class Runner:
    def __init__(self, builds, model_file):
        self.builds = builds
        self.model_file = model_file

    def flashrt(self, trials, variables=None):
        return self._run(self.builds.flashrt, trials, variables)

    def both(self, stock_trials, flashrt_trials, variables=None):
        """Stock's and FlashRT's outcomes, from two workers side by side."""
        for trial in stock_trials:
            self.model_file(trial.case.preset)  # before two threads ask for it
        with ThreadPoolExecutor(1) as pool:
            stock = pool.submit(self._run, self.builds.stock, stock_trials, variables)
            ours = self.flashrt(flashrt_trials, variables)
            return stock.result(), ours

    def _run(self, build, trials, variables):
        """An outcome for each trial. After a crash, a new worker takes the rest."""
        outcomes = []
        for _ in range(MOST_CRASHES):
            if len(outcomes) < len(trials):
                outcomes += self.work(build, trials[len(outcomes) :], variables)[0]
        return outcomes + [Outcome(crash="not run, after too many crashes") for _ in trials[len(outcomes) :]]

    def work(self, build, trials, variables=None, wrapper=()):
        """One worker's outcomes, up to that of the trial in which it crashed, and its whole log."""
        environment = Rig(self.builds).environment(build, SWITCHES | (variables or {}))
        environment |= python_path()
        with tempfile.TemporaryDirectory() as name:
            job = Job(build, [(trial, self.model_file(trial.case.preset)) for trial in trials])
            Path(name, "job").write_bytes(pickle.dumps(job))
            status, log = execute([*wrapper, sys.executable, "-P", "-m", "kit.worker", name], environment)
            files = [Path(name, str(number)) for number in range(len(trials))]
            outcomes = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
        _loading, *sections = parts = log.split(TRIAL_MARK)
        for outcome, section in zip(outcomes, sections, strict=False):
            outcome.log = section
        if status != 0:
            ending = "\n".join(line for line in parts[-1].splitlines() if not line.startswith("frt-"))
            print(ending[-1500:])
            outcomes = [*outcomes[: len(trials) - 1], Outcome(crash=describe_exit(status, ending))]
        return outcomes, log


def execute(command, environment):
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    ) as process:
        try:
            output = process.communicate(timeout=HANG_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + b"\nerror: the worker hung"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output.decode(errors="replace")
