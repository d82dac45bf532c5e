from tcsched.support import memo


def test_a_table_is_emptied_once_in_so_many_programs():
    made = []
    once = memo.bounded_cache(8)(lambda key: made.append(key))
    once("a"), once("a")
    assert made == ["a"]
    for _ in range(memo._PROGRAMS):
        memo.count_program()
        once("a")
    assert made == ["a", "a"]
