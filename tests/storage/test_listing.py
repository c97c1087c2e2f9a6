from foveal.pipeline.photos.listing import find_photos
from foveal.runtime.storage import locate
from tests.samples import picture


def test_only_objects_that_no_name_explains_are_opened(bucket, gateway):
    picture(0).save(bucket.folder / "no-suffix", "JPEG")
    for name, text in {"a.jpg": "", "a.json": "{}", "notes": "words", "empty": ""}.items():
        (bucket.folder / name).write_text(text)
    root = locate(bucket.url)
    files = sorted(root.objects())
    gateway.requests.clear()
    # As AWS answers a request for a range of an empty object.
    gateway.fault = lambda request: request.startswith("GET") and request.endswith("empty") and 416
    assert find_photos(root, files) == ["a.jpg", "no-suffix"]
    assert gateway.fetched("") == ["empty", "no-suffix", "notes"]
