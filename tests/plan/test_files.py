import pytest

from anysize.plan.files import read_settings


@pytest.mark.parametrize(("indent", "gap"), [("  ", " "), ("\t", "\t"), ("\xa0\xa0", "\xa0")])
def test_tabs_and_no_break_spaces_lay_a_plan_out_and_stay_in_names(tmp_path, indent, gap):
    lines = ["data:", f"{indent}scale:{gap}0.5", f"{indent}names:", f"{indent}-{gap}old\xa0wood"]
    (tmp_path / "plan.yaml").write_text("\n".join(lines), "utf-8")
    assert read_settings(tmp_path / "plan.yaml") == {"data": {"scale": 0.5, "names": ["old\xa0wood"]}}


@pytest.mark.parametrize("name", ["Größe", "a→b", "µm²"])
@pytest.mark.parametrize("encoding", ["cp1252", "gb2312"])
def test_a_utf8_plan_is_read_as_utf8_whatever_encoding_it_names_for_the_data(tmp_path, name, encoding):
    (tmp_path / "plan.yaml").write_text(f"data:\n  encoding: {encoding}\n  names: {name}\n", "utf-8")
    assert read_settings(tmp_path / "plan.yaml") == {"data": {"encoding": encoding, "names": name}}
