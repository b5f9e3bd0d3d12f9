"""A site's denoising autoencoder and conditional GAN, after Khan and Shang.

`augment.scale = 1` and `augment.components = 0` give the published networks on the raw features.
By default they are narrower and work on the site's own principal components.
"""
