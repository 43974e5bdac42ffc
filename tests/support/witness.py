"""Settings that are hard to pass on to workers, and a check that they arrive."""

import json

from tests.support import runs

ODD = "a b 'c' \"d\" $HOME ${HOME} $(touch ran) `touch ran`; touch ran\n#SBATCH --partition=none\n\\ %j \u6570"
TOKEN, API_KEY = "hf_0123secret", "4567secret"


class Witness:
    """Settings that are hard to pass on, and what the workers saw of them."""

    def __init__(self, root):
        self.records, self.cwd = root / "seen", root / "my $work; 'folder' %j"
        self.folder = self.cwd / 'out "1"\n#SBATCH --hold'
        for folder in (self.records, self.cwd):
            folder.mkdir()
        (self.cwd / "set up.sh").write_text('echo noise; read -r line; cd /; export SOURCED="$SOURCED$HOSTNAME"\n')
        self.env = {"WITNESS": str(self.records), "FROM_SHELL": ODD, "WANDB_API_KEY": API_KEY}
        self.words = [runs.reward("witness"), f"output_dir={self.folder}", "hw.setup_scripts=[set up.sh]"]
        self.words += [f"hw.env.TYPED={ODD}", "hw.env.HF_TOKEN=${oc.env:GIVEN_TOKEN}", "hw.env.LD_LIBRARY_PATH=/a b"]
        self.env["GIVEN_TOKEN"] = TOKEN

    def seen(self):
        return [json.loads(path.read_text()) for path in sorted(self.records.iterdir())]

    def check(self, result, ranks):
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        assert sorted(int(one["env"]["RANK"]) for one in self.seen()) == list(range(ranks))
        for one in self.seen():
            env = one["env"]
            assert (env["TYPED"], env["FROM_SHELL"], env["HF_TOKEN"], env["WANDB_API_KEY"]) == (
                ODD,
                ODD,
                TOKEN,
                API_KEY,
            )
            assert (one["cwd"], env["SOURCED"]) == (str(self.cwd), one["host"])
            assert env["LD_LIBRARY_PATH"].split(":")[0] == "/a b" and "" not in env["LD_LIBRARY_PATH"].split(":")
            assert TOKEN not in str(one["commands"]) and API_KEY not in str(one["commands"])
        written = [path.read_bytes() for path in self.cwd.rglob("*") if path.is_file()]
        assert not any(b"secret" in content for content in [*written, result.stdout.encode()])
        assert not list(self.cwd.rglob("ran"))
