"""``halfcat run`` runs a program as Python does, and reports on it."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

RUN = (sys.executable, "-m", "halfcat", "run")


def run(folder, command, code, *arguments, **environment):
    (folder / "program.py").write_text(textwrap.dedent(code))
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
@pytest.mark.parametrize("ending", ["sys.exit(3)", "1 / 0"])
def test_the_program_sees_and_does_the_same(tmp_path, program, ending):
    code = f"""
        import os, sys
        print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, "numpy" in sys.modules)
        print(sorted(os.environ.items()))
        import numpy
        {ending}
    """
    arguments = [*program, "--report", "-m", "--", "--help", "a b"]
    assert run(tmp_path, RUN, code, *arguments) == run(tmp_path, [sys.executable], code, *arguments)


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customized')")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    code = "import sitecustomize; print(sitecustomize.__file__)"
    assert run(tmp_path, RUN, code, "program.py", PYTHONPATH=path)[1].endswith(
        f"customized\n{tmp_path}/site/sitecustomize.py\n"
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("options", [[], ["--report"]])
def test_a_program_whose_workers_alone_use_numpy(tmp_path, method, options):
    code = f"""\
        import multiprocessing.managers, sys
        def work():
            import numpy as np
            np.concatenate([np.ones(9)])
            print("halfcat.ufuncs" in sys.modules)
        if __name__ == "__main__":
            print("numpy" in sys.modules, flush=True)  # so OMP_NUM_THREADS can still be set
            worker = multiprocessing.get_context("{method}").Process(target=work)
            worker.start()
            worker.join()
    """
    status, printed, report = run(tmp_path, RUN, code, *options, "program.py")
    assert (status, printed) == (0, "False\nTrue\n")
    assert bool(re.search("program.py:4 +NumPy join in workers", report)) == bool(options)


def test_a_report_after_ctrl_c_in_a_folder_that_is_gone(tmp_path):
    code = """\
        import os, tempfile, numpy as np
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            np.concatenate([np.ones(9)])
            raise KeyboardInterrupt
    """
    status, _, report = run(tmp_path, RUN, code, "--report", "program.py")
    assert status == -signal.SIGINT and "\nprogram.py:4  NumPy join" in report


def test_a_report_on_a_program_that_gains_nothing(tmp_path):
    status, printed, report = run(
        tmp_path, RUN, "print('done'); raise SystemExit(4)", "--report", "program.py"
    )
    assert (status, printed) == (4, "done\n") and "halfcat will not help" in report


def test_a_report_by_source_line(tmp_path):
    code = """\
        import numpy as np, torch
        from torch.utils.data import DataLoader, TensorDataset
        x, a = torch.ones(512, 512).half(), np.ones(50_000, np.float16)
        def main():
            for _ in range(5):
                torch.cat([x, x])
                x.long()
                assert (a * a).all()
                np.stack([a, a])
            list(DataLoader(TensorDataset(x), 128))
            list(DataLoader(TensorDataset(x), 256, num_workers=1, multiprocessing_context="fork"))
            try:
                torch.cat([x, x[0]])
            except RuntimeError:
                x[1:].clone()
        main()
    """
    status, _, report = run(tmp_path, RUN, code, "--report", "program.py", TMPDIR=str(tmp_path))
    assert status == 0 and "Joins, copies, collation and half math took" in report
    rows = [re.split(r"\s{2,}", line) for line in report.splitlines() if line.startswith("program.py")]
    assert {(*row[:4], row[6]) for row in rows} >= {
        ("program.py:6", "join", "5", "5.24 MB", "yes"),
        ("program.py:7", "copy", "5", "10.5 MB", "no"),
        ("program.py:8", "half math", "5", "500 kB", "yes"),
        ("program.py:9", "NumPy join", "5", "1 MB", "no"),
        ("program.py:10", "collation", "4", "524 kB", "yes"),
        ("program.py:11", "collation in workers", "2", "524 kB", "yes"),
        ("program.py:15", "copy", "1", "523 kB", "no"),
    }
    assert not list(tmp_path.glob("halfcat-report-*"))


def test_an_interrupt_during_a_report_is_not_lost(tmp_path):
    code = """
        import signal, numpy as np
        a = np.ones(4000, np.float16)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    b = a + a
            except KeyboardInterrupt:
                pass
        print((a + a).min())
    """
    assert run(tmp_path, RUN, code, "--report", "program.py")[:2] == (0, "2.0\n")
