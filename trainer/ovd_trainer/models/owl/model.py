"""The detector. A query for a trained class goes to its expert, and any other to the pretrained model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ovd_corpus.compiling import Compiler
from ovd_trainer.data.batches import Batch, Images
from ovd_trainer.data.negatives import Vocabulary
from ovd_trainer.models.base import DetectionModel, Detections, Proposals, full_precision
from ovd_trainer.models.owl.cache import shared_cache
from ovd_trainer.models.owl.crops import crop_source, shake
from ovd_trainer.models.owl.expert import Expert
from ovd_trainer.models.owl.loss import crop_losses, match_patches, patch_losses, word_loss
from ovd_trainer.models.owl.pretrained import TUNED_PARTS, Embedded, Patches, PretrainedOwl
from ovd_trainer.models.owl.text import UNTRAINED, OwlText, Queries
from ovd_trainer.models.parts.boxes import clip, nms_in_groups
from ovd_trainer.models.parts.matching import Matches
from ovd_trainer.models.parts.open_corpus import build_goat
from ovd_trainer.recipe import OwlSettings, Recipe

NO_OBJECT = -30.0  # the logit of a patch that its image does not have
SHAKE = 0.05  # the most by which training moves the sides of a box before cropping it
CANDIDATES = 4  # boxes that go into suppression, for each that may be reported


class Prediction(NamedTuple):
    scores: Tensor  # [images, patches, queries], from 0 to 1
    boxes: Tensor  # [images, patches, 1 + lessons, 4]: the pretrained model's corners, then each expert's
    sources: Tensor  # int64 [queries]: which of those boxes each query takes


class Owl(DetectionModel):
    text: OwlText
    has_onnx = True
    trained_threshold = 0.4
    free_text_threshold = 0.13

    def __init__(self, recipe: Recipe, text_width: int, text: OwlText) -> None:
        super().__init__()
        assert isinstance(recipe.model, OwlSettings)
        settings = recipe.model
        self.settings = settings
        self.execution = recipe.run
        self.text = text
        self.text_width = text_width
        self.pretrained = PretrainedOwl(text.folder, settings, recipe.run.precision)
        self.experts = nn.ModuleList()
        for lesson in text.lessons:
            commonest = torch.from_numpy(text.mean_prompts(lesson.commonest))
            self.experts.append(Expert(lesson, commonest, self.pretrained.width, settings.width))
        self.experts[:-1].requires_grad_(False)
        self.goat = build_goat(recipe.goat, self.pretrained.width, text_width)
        if self.goat is not None:
            self.goat.projection.weight.data.copy_(self.pretrained.class_head.dense0.weight)

    def forward(self, batch: Batch, vocabulary: Vocabulary) -> dict[str, Tensor]:
        expert = self._expert(-1)
        patches = self.pretrained(batch.images)
        embedded = self.pretrained.embed(patches)
        hidden, boxes = self._patch_head(expert, patches, embedded)

        def corrected(texts: Tensor) -> Tensor:
            logits = expert.patch_head.correct(
                self._logits(patches, embedded, texts), hidden, vocabulary.classes
            )
            return logits.masked_fill(~patches.inside[..., None], NO_OBJECT)

        logits = [
            corrected(each)
            for each in (vocabulary.embeddings, vocabulary.open_embeddings)
            if each is not None
        ]
        with full_precision(boxes):
            pairs = match_patches(logits[0], boxes, patches.inside, batch, vocabulary)
            sums = patch_losses(logits, boxes, pairs, self.settings.nms, batch, vocabulary)
        source = crop_source(batch.images)
        sums |= self._crop_losses(source, boxes.detach(), logits[0].detach(), pairs, batch, vocabulary)
        if expert.describer is not None:
            sums["words"] = self._word_loss(source, patches, pairs, batch)
        return {name: value / max(vocabulary.step_objects, 1) for name, value in sums.items()}

    def detect(self, images: Images, texts: Tensor, limit: int, masks: bool = False) -> list[Detections]:
        return self._best(self.predict(images, self.pretrained(images), texts), images.sizes, limit)

    def detect_one(self, picture: Tensor, images: Images, texts: Tensor, limit: int) -> Detections:
        features, boxes = self.pretrained.see_batch(picture)
        boxes = boxes.flatten(1, 2)
        inside = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        patches = Patches(features, boxes, inside, self.pretrained.patch_sizes(images.sizes))
        return self._best(self.predict(images, patches, texts, lazily=False), images.sizes, limit)[0]

    def _best(self, prediction: Prediction, sizes: Tensor, limit: int) -> list[Detections]:
        scores, boxes, sources = prediction
        count = sources.shape[0]  # `len` would fix the number of queries in an exported graph
        found = []
        for own_scores, own_boxes, size in zip(scores, boxes, sizes, strict=True):
            best, pairs = own_scores.flatten().topk(torch.sym_min(CANDIDATES * limit, own_scores.numel()))
            queries = pairs % count
            corners = clip(own_boxes[pairs // count, sources[queries]], size)
            kept = nms_in_groups(corners, best, queries, self.settings.nms)[:limit]
            kept = kept[best[kept] > 0]
            found.append(Detections(corners[kept], best[kept], queries[kept]))
        return found

    def propose(self, images: Images, texts: Tensor) -> list[Proposals]:
        """OWL-ViT has no objectness of its own, so a box's best score for any query stands in."""
        patches = self.pretrained(images)
        if self.pretrained.objectness_head is None:
            scores, every_box, sources = self.predict(images, patches, texts)
            scores, best = scores.max(dim=-1)
            boxes = every_box.take_along_dim(sources[best][..., None, None], dim=2)[:, :, 0]
        else:
            scores = self.pretrained.objectness_head(patches.features).flatten(1).float().sigmoid()
            boxes = patches.boxes
        proposals = []
        for own_scores, own_boxes, inside in zip(scores, boxes, patches.inside, strict=True):
            ordered, order = own_scores[inside].sort(descending=True)
            proposals.append(Proposals(own_boxes[inside][order], ordered))
        return proposals

    def predict(self, images: Images, patches: Patches, texts: Tensor, lazily: bool = True) -> Prediction:
        """Every patch's score for every query. Unless `lazily`, no step depends on a tensor's values."""
        queries = Queries.unpack(texts, self.text_width)
        embedded = self.pretrained.embed(patches)
        logits = self._logits(patches, embedded, queries.texts, at_test=True)
        is_described = queries.words.shape[1] > 0 and (not lazily or bool(queries.words.any()))
        asked = [each for each in range(len(self.experts)) if not lazily or (queries.lessons == each).any()]
        name_logits = logits
        source = crop_source(images) if asked or is_described else None
        if source is not None and is_described:
            name_logits = self._logits(patches, embedded, queries.names, at_test=True)
            logits = logits + self._word_evidence(source, patches, queries.words)
        scores = logits.sigmoid()
        boxes = [patches.boxes] * (1 + len(self.experts))
        for lesson in asked:
            assert source is not None
            own, boxes[1 + lesson] = self._ask_expert(
                lesson, source, patches, embedded, name_logits, queries, lazily
            )
            # "Red bus" gets the expert's odds for "bus", times what "red" does to the pretrained odds.
            weighted = own * (logits - name_logits).exp()
            scores = torch.where(queries.lessons == lesson, weighted / (1 - own + weighted), scores)
        return Prediction(
            scores * patches.inside[..., None], torch.stack(boxes, dim=2), queries.lessons - UNTRAINED
        )

    def stored_weights(self) -> dict[str, Tensor]:
        """Not those that are still as they were published."""
        tuned = tuple(f"pretrained.{part}." for each in self.text.lessons for part in TUNED_PARTS[each.tuned])
        return {
            name: tensor
            for name, tensor in self.state_dict().items()
            if not name.startswith("pretrained.") or name.startswith(tuned)
        }

    def continue_from(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The new expert starts from what the last one knows."""
        lessons = self.text.lessons
        earlier = {name: each for name, each in weights.items() if name.startswith("experts.")}
        own = self.stored_weights()
        if len(lessons) > 1 and all(
            name in own and own[name].shape == earlier[name].shape for name in earlier
        ):
            self.load_state_dict(earlier, strict=False)
            self._expert(-1).follow(self._expert(-2), lessons[-2], lessons[-1])
        newest = f"experts.{len(lessons) - 1}."
        return {
            name: new for name, new in own.items() if name.startswith((newest, "pretrained.", "goat."))
        } | weights

    def keep_features(self) -> None:
        is_published = all(each.tuned != "whole" for each in self.text.lessons)
        if self.pretrained.is_frozen and self.pretrained.mean.is_cpu and self.execution.cache_megabytes:
            weights = self.text.reference.revision if is_published else object()
            tower = (weights, self.execution.precision, self.settings.fit)
            self.pretrained.cache = shared_cache(self.execution.cache_megabytes, *tower)

    def cached_view_bytes(self) -> int:
        return self.pretrained.cache.mean_bytes() if self.pretrained.cache else 0

    def is_slow(self, parameter_name: str) -> bool:
        return parameter_name.startswith(("pretrained.", "goat."))

    def compile_layers(self, compiler: Compiler) -> None:
        compiler.layers(self.pretrained.tower.encoder.layers)

    def how_it_ran(self) -> dict[str, str]:
        return super().how_it_ran() | ({"frozen tower": "int8"} if self.pretrained.frozen else {})

    def _expert(self, lesson: int) -> Expert:
        expert = self.experts[lesson]
        assert isinstance(expert, Expert)
        return expert

    def _logits(self, patches: Patches, embedded: Embedded, texts: Tensor, at_test: bool = False) -> Tensor:
        logits = embedded.logits(texts)
        if self.goat is not None:
            return logits + self.goat(patches.features.flatten(1, 2), texts if at_test else None)
        return logits

    def _patch_head(self, expert: Expert, patches: Patches, embedded: Embedded) -> tuple[Tensor, Tensor]:
        best_logits = embedded.logits(expert.commonest).detach().amax(dim=-1)
        return expert.patch_head(patches, best_logits)

    def _ask_expert(
        self,
        lesson: int,
        source: Tensor,
        patches: Patches,
        embedded: Embedded,
        logits: Tensor,
        queries: Queries,
        lazily: bool,
    ) -> tuple[Tensor, Tensor]:
        """Scores for the queries of this lesson, and a box for each patch.

        A query scores nothing where its first score is below the floor. So the patches that are below it for
        all queries need no second look, and still no query's scores depend on the others.
        """
        expert = self._expert(lesson)
        is_own = queries.lessons == lesson
        classes = queries.classes * is_own
        hidden, boxes = self._patch_head(expert, patches, embedded)
        logits = expert.patch_head.correct(logits, hidden, classes)
        first = logits.sigmoid()
        passes = (first >= self.settings.score_floor) & is_own & patches.inside[..., None]
        count = max(1, int(passes.any(dim=-1).sum(dim=1).max())) if lazily else logits.shape[1]
        chosen = (first * passes).amax(dim=-1).topk(count).indices[..., None]
        looked = expert.crop_head(source, boxes.take_along_dim(chosen, 1))
        second = expert.crop_head.correct(logits.take_along_dim(chosen, 1), looked.hidden, classes).sigmoid()
        scores = torch.zeros_like(first).scatter(1, chosen.expand_as(second), second) * passes
        return scores, boxes.scatter(1, chosen.expand(-1, -1, 4), looked.boxes)

    def _word_evidence(self, source: Tensor, patches: Patches, words: Tensor) -> Tensor:
        features = patches.features.flatten(1, 2)
        describers = (self._expert(lesson).describer for lesson in range(len(self.experts)))
        evidence = [each.evidence(source, patches.boxes, features) for each in describers if each is not None]
        with full_precision(source):
            return torch.cat(evidence, dim=-1) @ words.T

    def _crop_losses(
        self,
        source: Tensor,
        boxes: Tensor,
        logits: Tensor,
        pairs: Matches,
        batch: Batch,
        vocabulary: Vocabulary,
    ) -> dict[str, Tensor]:
        """On the likeliest patches, among which those that were matched to objects have a head start."""
        head = self._expert(-1).crop_head
        likeliest = logits.masked_fill(~vocabulary.active[:, None], NO_OBJECT).amax(dim=-1)
        priority = likeliest + torch.rand_like(likeliest)
        priority[pairs.image, pairs.query] += 2
        chosen = priority.topk(min(self.settings.crops, priority.shape[1])).indices[..., None]
        before = boxes.take_along_dim(chosen, 1)
        before = shake(before, SHAKE * torch.rand_like(before[..., :1]))
        looked = head(source, before)
        second = head.correct(logits.take_along_dim(chosen, 1), looked.hidden, vocabulary.classes)
        is_patch = likeliest.take_along_dim(chosen[..., 0], 1) > NO_OBJECT
        with full_precision(second):
            return crop_losses(
                before, looked, second.masked_fill(~is_patch[..., None], NO_OBJECT), batch, vocabulary
            )

    def _word_loss(self, source: Tensor, patches: Patches, pairs: Matches, batch: Batch) -> Tensor:
        describer = self._expert(-1).describer
        assert describer is not None
        own_patches = torch.zeros_like(batch.boxes[..., :1], dtype=torch.int64)
        own_patches[pairs.image, pairs.target, 0] = pairs.query
        features = patches.features.detach().flatten(1, 2).take_along_dim(own_patches, 1)
        logits = describer(source, shake(batch.boxes, SHAKE), features)
        return word_loss(logits, batch, self.text.lessons[-1].words)
