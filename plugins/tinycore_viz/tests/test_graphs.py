import itertools

from viz_support import kernel_at

from tinycore_viz.graphs import MOST_DRAWN, Difference

# sqrt(-(-x) + y) becomes sqrt(x + y).
NODES = [
    ("PARAM", "float32", [], "(0,)"),
    ("PARAM", "float32", [], '"]; x -> y; "'),
    ("NEG", "float32", [0], ""),
    ("NEG", "float32", [2], ""),
    ("ADD", "float32", [3, 1], ""),
    ("SQRT", "float32", [4], ""),
    ("ADD", "float32", [0, 1], ""),
    ("SQRT", "float32", [6], ""),
]


def marks(drawing):
    return {node["id"]: node["mark"] for node in drawing["nodes"] if node["mark"]}


def test_a_pass_marks_what_changed_and_not_all_above_it():
    assert marks(Difference(NODES, 5, 7, "before").drawing()) == {2: "removed", 3: "removed"}
    assert marks(Difference(NODES, 7, 5, "after").drawing()) == {2: "added", 3: "added"}
    assert marks(Difference(NODES, 5, 7, "after").drawing()) == {}


def test_a_match_has_its_result_to_the_right():
    drawing = Difference(NODES, 4, 6, "both").drawing()
    assert marks(drawing) == {2: "removed", 3: "removed", 4: "removed", 6: "added"}
    tagged = {node["tag"]: node for node in drawing["nodes"]}
    assert tagged["matched"]["x"] < tagged["result"]["x"]
    assert [(x["from"], x["to"]) for x in drawing["edges"] if x["becomes"]] == [(4, 6)]


def test_a_large_graph_is_cut_and_can_be_followed():
    chain = [NODES[0], *(("NEG", "float32", [i], "") for i in range(5000))]
    difference = Difference(chain, 5000, 5000, "after")
    drawing = difference.drawing()
    assert (len(drawing["nodes"]), drawing["total"]) == (MOST_DRAWN, 5001)
    (cut,) = (node["id"] for node in drawing["nodes"] if node["cut"])
    assert cut - 1 in [node["id"] for node in difference.drawing(cut)["nodes"]]
    assert len(difference.listing()) == 5001


def test_every_pass_and_match_is_laid_out_with_no_overlap(trace):
    detail = trace.detail(kernel_at(trace, "model.py:9")["id"])
    pairs = [(x["before"], x["after"], "after") for x in detail["passes"] if x["after"] is not None]
    pairs += [(a, b, "both") for x in detail["passes"] for _, a, b, _ in x["matches"]]
    assert len(pairs) > 12
    for pair in pairs:
        drawing = Difference(detail["nodes"], *pair).drawing()
        boxes = {node["id"]: node for node in drawing["nodes"]}
        for a, b in itertools.combinations(boxes.values(), 2):
            sides = ("x", "width"), ("y", "height")
            assert any(abs(a[at] - b[at]) >= (a[size] + b[size]) / 2 for at, size in sides)
        for edge in drawing["edges"]:
            assert edge["becomes"] or boxes[edge["from"]]["y"] < boxes[edge["to"]]["y"]
