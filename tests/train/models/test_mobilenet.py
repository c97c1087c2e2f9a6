import pytest
import timm
import torch

from foveal.runtime.weights import weights_file
from foveal.train.models.mobilenet import EMBEDDING_WIDTH, MOBILENET, Mobilenet
from foveal.train.settings import Settings


@pytest.mark.slow
@torch.no_grad()
def test_the_layers_give_timms_embedding():
    model = Mobilenet(Settings("mobilenet"), outputs=2)
    model.load_pretrained()
    reference = timm.create_model(MOBILENET, checkpoint_path=weights_file(MOBILENET)).eval()
    reference.reset_classifier(0)
    images = torch.randint(256, (2, 224, 224, 3), generator=torch.Generator().manual_seed(0))
    features, expected = model.encode(0, images), reference(model.normalise(images))
    assert features.shape == (2, sum(model.widths)) and expected.std() > 0.1
    assert torch.allclose(features[:, -EMBEDDING_WIDTH:], expected, atol=1e-3)
