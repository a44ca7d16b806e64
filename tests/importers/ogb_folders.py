import numpy as np


def write_ogb_folder(folder, binary=False, split="time", **changes):
    """Four nodes with the edges 0->1, 1->2 and 3->1."""
    arrays = {
        "edge": [[0, 1], [1, 2], [3, 1]],
        "node-feat": [[0.5, 1], [2, 3], [4, 5], [6, 7]],
        "node-label": [[0], [2], [1], [np.nan]],
        "num-node-list": [[4]],
        "num-edge-list": [[3]],
    } | changes
    arrays = {name: np.array(values) for name, values in arrays.items() if values is not None}
    (folder / "raw").mkdir(parents=True)
    if binary:
        np.savez_compressed(
            folder / "raw" / "data.npz",
            edge_index=arrays["edge"].T,
            node_feat=arrays["node-feat"],
            num_nodes_list=arrays["num-node-list"][0],
        )
        np.savez(folder / "raw" / "node-label.npz", node_label=arrays["node-label"])
    else:
        for name, values in arrays.items():
            np.savetxt(folder / "raw" / f"{name}.csv.gz", values, "%s", ",")
    (folder / "split" / split).mkdir(parents=True)
    for node, name in enumerate(("train", "valid", "test")):
        np.savetxt(folder / "split" / split / f"{name}.csv.gz", [node], "%d")
    return folder
