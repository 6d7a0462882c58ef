"""Train on scikit-learn's handwritten digits, then show what the model makes of some that it never saw."""

import json

from sklearn.datasets import load_digits

import plainnet

model = plainnet.train("digits")
print(f"\nTest accuracy: {model.result.top1:.1%} on {model.result.images} images. The model is in {model.run}\n")

digits = load_digits()
test_rows = json.loads((model.run / "splits.json").read_text())["rows"]["test"][:5]
images = digits.images[test_rows] / 16  # ink from 0 to 1

for line in range(8):
    print("".join("".join(" .:+#"[round(ink * 4)] * 2 for ink in image[line]) for image in images))
guesses = [prediction["top"][0] for prediction in model.predict(list(images), top=1)]
print("".join(f"{guess['label']} ({guess['probability']:.1%})".center(16) for guess in guesses))
print("".join(f"truth: {label}".center(16) for label in digits.target[test_rows]))
