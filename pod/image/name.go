package image

import (
	_ "crypto/sha256" // A digest is valid only if its algorithm is linked in.
	_ "crypto/sha512"
	"fmt"
	"slices"
	"strings"

	"github.com/distribution/reference"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// name is a valid image name, in the forms that are needed of it.
type name struct {
	// written is as the user wrote it: busybox:1.
	written string
	// untagged is that without its tag and digest, as pull records have it: busybox.
	untagged string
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
	n := name{
		written:    image,
		untagged:   strings.TrimSuffix(image, strings.TrimPrefix(named.String(), named.Name())),
		tagged:     image,
		full:       reference.TagNameOnly(named).String(),
		repository: named.Name(),
	}
	if digested, ok := named.(reference.Digested); ok {
		n.full = named.Name() + "@" + digested.Digest().String()
	} else if reference.IsNameOnly(named) {
		n.tagged += ":latest"
	}
	return n, nil
}

// version returns ":tag" or "@digest".
func (n name) version() string { return strings.TrimPrefix(n.full, n.repository) }

func (n name) isDigest() bool { return strings.HasPrefix(n.version(), "@") }

// isShort reports whether the name has no registry. To containerd that means
// Docker Hub, but CRI-O may look in others.
func (n name) isShort() bool {
	registry, _, _ := strings.Cut(n.untagged, "/")
	if registry == "docker.io" || registry == "index.docker.io" {
		return false
	}
	return strings.HasPrefix(n.repository, "docker.io/")
}

// mayMean reports whether a runtime may take the name for one in the repository.
func (n name) mayMean(repository string) bool {
	if repository == n.repository {
		return true
	}
	return n.isShort() && strings.HasSuffix(repository, "/"+n.untagged)
}

// noRepository stands for the repository of an image that has only an ID.
const noRepository = ""

// localImage is an image on the node, with the names that the runtime has for it.
type localImage struct {
	id    string
	names []name
	// repositories has those of the names, or else noRepository.
	repositories []string
}

func newLocalImage(image *runtimeapi.Image) localImage {
	local := localImage{id: image.GetId()}
	for _, listed := range slices.Concat(image.GetRepoTags(), image.GetRepoDigests()) {
		// Some runtimes list "<none>:<none>", which no pod can ask for.
		if n, err := parseName(listed); err == nil {
			local.names = append(local.names, n)
			local.repositories = append(local.repositories, n.repository)
		}
	}
	slices.Sort(local.repositories)
	local.repositories = slices.Compact(local.repositories)
	if len(local.repositories) == 0 {
		local.repositories = []string{noRepository}
	}
	return local
}

func (i localImage) isIn(repository string) bool { return slices.Contains(i.repositories, repository) }

func (i localImage) hasTagIn(repository string) bool {
	return slices.ContainsFunc(i.names, func(n name) bool { return n.repository == repository && !n.isDigest() })
}

// hasDigestIn is true of every repository that the image was pulled from, and of
// few images that were loaded from an archive.
func (i localImage) hasDigestIn(repository string) bool {
	return slices.ContainsFunc(i.names, func(n name) bool { return n.repository == repository && n.isDigest() })
}

// spellings returns the usual ways in which a pod may name the image.
func (i localImage) spellings() []string {
	var spellings []string
	for _, n := range i.names {
		onHub := strings.TrimPrefix(n.full, "docker.io/")
		for _, spelling := range []string{n.full, onHub, strings.TrimPrefix(onHub, "library/")} {
			spellings = append(spellings, spelling, strings.TrimSuffix(spelling, ":latest"))
			for _, digest := range i.names {
				if digest.isDigest() {
					spellings = append(spellings, spelling+digest.version())
				}
			}
		}
	}
	return spellings
}
