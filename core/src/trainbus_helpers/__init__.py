"""What several plugins share and the engine never uses: files, locks, credentials and weights.

Import these under their public names, such as `trainbus.storage`.
"""
