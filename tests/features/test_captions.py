from reelcache.features.captions import Caption, captions_from_row, captions_to_row, holds_captions


def test_captions_come_back_whole_and_in_order_of_time():
    whole, late, early = Caption("雪 on a hill 🛷"), Caption("b\n", 2.5), Caption("é", 0.04, 2.5)
    row = captions_to_row([late, whole, early])
    assert captions_from_row(row) == [whole, early, late]
    assert row["times"].tolist() == [[-1, -1], [0.04, 2.5], [2.5, -1]]
    assert holds_captions(row)
    assert not holds_captions(["features", "times"])
    assert captions_from_row(captions_to_row([])) == []
