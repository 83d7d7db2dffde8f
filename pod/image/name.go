package image

import (
	_ "crypto/sha256" // A digest is valid only if its algorithm is linked in.
	_ "crypto/sha512"
	"fmt"

	"github.com/distribution/reference"
)

// name is a valid image name, in the forms that are needed of it.
type name struct {
	// tagged is as the user wrote it, with :latest if it had no tag or digest. The
	// runtime gets this form, since it may have its own rules for short names.
	tagged string
	// full is as runtimes list it: docker.io/library/busybox:latest.
	full string
	// repository is what credentials are matched with: docker.io/library/busybox.
	repository string
}

func parseName(image string) (name, error) {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return name{}, fmt.Errorf("couldn't parse image name %q: %w", image, err)
	}
	n := name{tagged: image, full: reference.TagNameOnly(named).String(), repository: named.Name()}
	if digested, ok := named.(reference.Digested); ok {
		n.full = named.Name() + "@" + digested.Digest().String()
	} else if reference.IsNameOnly(named) {
		n.tagged += ":latest"
	}
	return n, nil
}
