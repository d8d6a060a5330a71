name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build
      - name: The tag must be the package's version
        run: ls dist/grail_subnet-"${GITHUB_REF_NAME#v}"-*.whl
      - run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

  images:
    needs: wheel
    # The images need some 60 GB of disk: name a large runner.
    runs-on: ${{ vars.IMAGE_RUNNER || 'ubuntu-latest' }}
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ vars.IMAGE_REGISTRY }}
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          for target in base miner; do
            docker build -f docker/Dockerfile --target "$target" --build-arg TORCH_INDEX -t "grail-$target" .
          done
          docker run --rm grail-miner version
      - name: Push, if the repository names a registry
        if: env.REGISTRY != ''
        env:
          TOKEN: ${{ secrets.IMAGE_TOKEN || github.token }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          for target in base miner; do
            image="$REGISTRY/${GITHUB_REPOSITORY,,}-$target:$GITHUB_REF_NAME"
            docker tag "grail-$target" "$image"
            docker push "$image"
          done
