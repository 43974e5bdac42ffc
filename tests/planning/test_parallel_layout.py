import numpy as np

from trainers.planning.parallel_layout import ParallelLayout


def test_groups_are_the_lines_of_a_row_major_grid():
    layout = ParallelLayout.of(24, tp=2, pp=3)
    grid = np.arange(24).reshape(3, 4, 2)
    assert layout.shape == grid.shape
    for (stage, replica, part), rank in np.ndenumerate(grid):
        assert list(layout.group("pp", rank)) == grid[:, replica, part].tolist()
        assert list(layout.group("dp", rank)) == grid[stage, :, part].tolist()
        assert list(layout.group("tp", rank)) == grid[stage, replica, :].tolist()
    assert layout.pipeline_ends() == [[rank, rank + 16] for rank in range(8)]
