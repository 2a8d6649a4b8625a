"""The report, in a real browser: Chromium, through its driver."""

import itertools
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from support import Model, normal

import qnn_ep
from qnn_ep.tools.diagnose import report as reporting

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="document.title=1">{{7*7}}<!--'


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        assert os.environ.get("CI") != "true", "CI must install chromium and its driver"
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # Chromium's sandbox does not start for root, as in a container.
    for flag in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "window-size=1400,1000"):
        options.add_argument(f"--{flag}")
    for flag in ("disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_network_conditions(offline=True, latency=0, throughput=0)
        yield opened


@pytest.fixture
def page(browser, tmp_path):
    """Opens the report on a model. No script may fail, and nothing may be fetched."""

    def open_report(model, *arguments, **keywords):
        path = tmp_path / "report.html"
        result = qnn_ep.report(model, *arguments, out=path, **keywords)
        browser.get(path.as_uri())
        return result

    yield open_report
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def one(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return browser.execute_script(script, selector)


def click(browser, element):
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    webdriver.ActionChains(browser, duration=0).click(element).perform()


def colour_of(browser, name):
    script = """
        const boxes = [...document.querySelectorAll('#block .node')];
        const box = boxes.find(box => box.querySelector('title').textContent === arguments[0]);
        return getComputedStyle(box.querySelector('.frame')).fill"""
    return browser.execute_script(script, name)


def test_the_report_leads_with_the_culprit_and_responds(browser, page, mlp, break_relu):
    break_relu("/block.1/Relu")
    with pytest.warns(qnn_ep.QnnWarning, match="failed its check"):
        result = page(mlp().bytes(), cpu_nodes="/block.0/Relu")
    assert texts(browser, ".finding.bad .link") == ["/block.1/Relu"]
    assert texts(browser, "#details h3") == ["/block.1/Relu"]
    assert f"{result.comparison.sqnr_db:.1f} dB" in texts(browser, ".figure b")
    assert "say nothing about a device" in one(browser, "#times").text
    assert "not a measurement" in one(browser, "#estimates").text

    colours = [colour_of(browser, f"/block.{i}/Relu") for i in range(3)]
    assert colours[0] != colours[1] == colours[2]
    Select(one(browser, "#colour")).select_by_visible_text("own error")
    assert len({colour_of(browser, f"/block.{i}/Relu") for i in range(3)}) == 3

    # The lowest point of the plot is the culprit's, and has the ring.
    points = browser.find_elements(By.CSS_SELECTOR, "#plot .own_db circle")
    assert len(points) == sum(layer.own_db is not None for layer in result.comparison.layers) == 5
    lowest = max(points, key=lambda point: float(point.get_attribute("cy")))
    assert lowest.get_attribute("cx") == one(browser, "#plot .ring").get_attribute("cx")
    click(browser, points[0])
    assert texts(browser, "#details h3") == ["/block.0/MatMul"]

    def own_errors():
        cells = texts(browser, "#layers td:nth-child(4)")
        assert cells[-1] == ""  # The layer on the CPU.
        return [float(cell.replace("exact", "inf")) for cell in cells[:-1]]

    for descending in (False, True):
        click(browser, one(browser, "#layers th:nth-child(4) button"))
        assert own_errors() == sorted(own_errors(), reverse=descending)
    one(browser, "#nodes input").send_keys("relu cpu_nodes")
    assert texts(browser, "#nodes td:nth-child(2)") == ["/block.0/Relu"]
    click(browser, one(browser, "#nodes .link"))
    assert "cpu_nodes keeps it on the CPU" in one(browser, "#details").text


def test_names_stay_text(browser, page, mlp, break_relu, tmp_path):
    break_relu(MARKUP)
    m = mlp(1, relu_name=MARKUP.replace("{", "{{").replace("}", "}}"))
    page(m.save(tmp_path / "&amp;.onnx"), verify="off")  # A repair would take it off the NPU.
    assert browser.title == "&amp;.onnx: qnn_ep report"
    assert not texts(browser, "img")
    for selector in ("#details h3", "#block title", "#layers .link", "#times .link", ".bad .link"):
        assert MARKUP in texts(browser, selector)


def test_two_thousand_nodes_stay_readable(browser, page):
    """Most are kept on the CPU, where they cost the test no time."""
    m = Model()
    x = mask = m.MatMul(m.input(normal(2, 8)), normal(8, 8), name="/stem/MatMul")
    for i in range(100):
        y = x
        for j in range(6):
            scope = f"/layer.{i}/part.{j}"
            y = m.Mul(
                m.Sin(y, name=f"{scope}/Sin"),
                m.Cos(y, name=f"{scope}/Cos"),
                name=f"{scope}/{'W' * 40}",
            )
        x = m.Add(m.Add(x, y, name=f"/layer.{i}/Add"), mask, name=f"/layer.{i}/Masked")
    result = page(m.bytes(), cpu_nodes="/layer.*")
    assert len(result.explanation.nodes) == 2001
    assert len(texts(browser, "#nodes tbody tr")) == 200

    blocks = browser.find_elements(By.CSS_SELECTOR, "#overview .box")
    assert 50 < len(blocks) < 120
    one(browser, "#find").send_keys("layer.77/part.3/Cos", Keys.ENTER)
    assert texts(browser, "#details h3") == ["/layer.77/part.3/Cos"]
    assert "layer.77" in texts(browser, "#overview .selected .title")[0]
    pane, chosen = one(browser, "#block").rect, one(browser, "#block .selected").rect
    assert pane["y"] <= chosen["y"] <= pane["y"] + pane["height"] - chosen["height"]

    script = (
        "return [...document.querySelectorAll('#block .frame')].map(e => e.getBoundingClientRect())"
    )
    boxes = browser.execute_script(script)
    assert 12 <= len(boxes) <= 48
    assert all(box["width"] > 80 for box in boxes)
    for a, b in itertools.combinations(boxes, 2):
        assert (
            max(
                a["left"] - b["right"],
                b["left"] - a["right"],
                a["top"] - b["bottom"],
                b["top"] - a["bottom"],
            )
            > 0
        )
    labels = browser.find_elements(By.CSS_SELECTOR, ".node .small")
    assert max(label.rect["width"] for label in labels) < chosen["width"]
    click(browser, one(browser, "#overview .box"))
    assert texts(browser, "#details h3") == ["/stem/MatMul"]


def test_a_compiled_model_gets_the_parts_that_it_can(browser, page, mlp, tmp_path):
    qnn_ep.compile_model(mlp(1).save(tmp_path / "m.onnx"), tmp_path / "compiled.onnx", soc_model=60)
    result = page(tmp_path / "compiled.onnx", soc_model=60)
    assert result.comparison is None
    assert "There is no comparison" in one(browser, "#findings").text
    assert not one(browser, "#accuracy").is_displayed()
    assert texts(browser, "#block .title") == ["EPContext"]


def test_without_graphviz_the_rest_remains(browser, page, conv_chain, monkeypatch):
    monkeypatch.setattr(reporting, "draw", lambda placement: None)
    page(conv_chain([0.04, 1.0, 0.06]).bytes(), reference=conv_chain().bytes())
    assert not one(browser, "#graph").is_displayed()
    assert "pygraphviz" in one(browser, "#findings").text
    assert "Quantization dB" in texts(browser, "#layers th")


def test_a_failure_loses_no_file(mlp, tmp_path):
    model, old = mlp(1).save(tmp_path / "m.onnx"), tmp_path / "old.html"
    old.write_text("kept")
    for keywords, message in [
        ({"out": model}, "would overwrite"),
        ({"out": tmp_path}, "is a folder"),
        ({"out": old / "report.html"}, "cannot write"),
        ({"out": old, "inputs": {"y": 1}}, "no input 'y'"),
    ]:
        with pytest.raises(qnn_ep.InputError, match=message):
            qnn_ep.report(model, **keywords)
    assert old.read_text() == "kept"
    assert sorted(tmp_path.iterdir()) == [model, old]
