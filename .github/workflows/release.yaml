# Builds the wheels and the images from a tag, and keeps them as this run's artifacts. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Check the tag against the version
        run: |
          version=$(python3 engine/native/version.py)
          if [ "v${version%+*}" != "$GITHUB_REF_NAME" ]; then
            echo "The tag is $GITHUB_REF_NAME, but RELEASE in engine/native/version.py is ${version%+*}."
            exit 1
          fi
          echo "EXPERTD_VERSION=$version" >> "$GITHUB_ENV"

      - name: Make room for the CUDA toolkit
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - name: Build the wheels
        run: docker build --build-arg EXPERTD_VERSION --target wheels --output dist/wheels .

      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/wheels
          if-no-files-found: error

      - name: Build the images from those wheels
        run: |
          mkdir dist/images
          for target in cpu vulkan cuda; do
            image="expertd:${GITHUB_REF_NAME#v}-$target"
            docker build --build-context "wheels-$target=dist/wheels" --target "$target" --tag "$image" .
            docker run --rm "$image" doctor --device cpu
            docker save --output "dist/images/$target.tar" "$image"
          done

      - uses: actions/upload-artifact@v4
        with:
          name: images
          path: dist/images
          if-no-files-found: error
