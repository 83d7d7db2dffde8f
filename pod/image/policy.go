package image

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// VerificationPolicy says which of the node's images any pod may use. For the
// others, a pod needs credentials with which the image was pulled. The values are
// those of the kubelet's imagePullCredentialsVerificationPolicy.
type VerificationPolicy string

const (
	// NeverVerify lets any pod use any image that is on the node.
	NeverVerify VerificationPolicy = "NeverVerify"
	// NeverVerifyPreloadedImages lets any pod use the images that the manager did
	// not pull. It is the default.
	NeverVerifyPreloadedImages VerificationPolicy = "NeverVerifyPreloadedImages"
	// NeverVerifyAllowlistedImages lets any pod use those preloaded images that are
	// in [Options.VerificationAllowlist].
	NeverVerifyAllowlistedImages VerificationPolicy = "NeverVerifyAllowlistedImages"
	// AlwaysVerify has even a preloaded image pulled before its first use.
	AlwaysVerify VerificationPolicy = "AlwaysVerify"
)

// allowlist has repositories, and prefixes of them that end in a slash.
type allowlist []string

// parseVerification checks a policy, and returns its allowlist.
func parseVerification(policy VerificationPolicy, patterns []string) (allowlist, error) {
	if !slices.Contains([]VerificationPolicy{NeverVerify, NeverVerifyPreloadedImages, NeverVerifyAllowlistedImages, AlwaysVerify}, policy) {
		return nil, fmt.Errorf("Options.Verification is %q, which is not a policy", policy)
	}
	if len(patterns) > 0 && policy != NeverVerifyAllowlistedImages {
		return nil, fmt.Errorf("Options.VerificationAllowlist needs Options.Verification to be %s", NeverVerifyAllowlistedImages)
	}
	var list allowlist
	for i, pattern := range patterns {
		entry, err := parseAllowlistEntry(pattern)
		if err != nil {
			return nil, fmt.Errorf("Options.VerificationAllowlist[%d]: %q %w", i, pattern, err)
		}
		list = append(list, entry)
	}
	return list, nil
}

func parseAllowlistEntry(pattern string) (string, error) {
	// A wildcard is parsed with a path in its place. That has two parts, since a
	// single one on Docker Hub would gain "library/".
	var filler string
	if prefix, isWildcard := strings.CutSuffix(pattern, "/*"); isWildcard {
		filler = "a/b"
		pattern = prefix + "/" + filler
	}
	n, err := parseName(pattern)
	if err != nil {
		return "", errors.New(`is neither an image name nor the start of one followed by "/*"`)
	}
	if n.untagged != pattern {
		return "", errors.New("must have no tag or digest")
	}
	return strings.TrimSuffix(n.repository, filler), nil
}

func (l allowlist) has(repository string) bool {
	return slices.ContainsFunc(l, func(entry string) bool {
		if strings.HasSuffix(entry, "/") {
			return strings.HasPrefix(repository, entry)
		}
		return repository == entry
	})
}
