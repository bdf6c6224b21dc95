# Twelve model-labelled boxes on photographs that ship with scikit-image: astronaut (NASA) and rocket (SpaceX)
# are in the public domain; coffee (Rachel Michetti), chelsea (Stefan van der Walt) and camera (Lav Varshney)
# are CC0.
annotations: demo.json
images: "{scikit-image}"
