package config

import (
	"errors"
	"strings"

	"github.com/distribution/reference"
	"k8s.io/kubelet/config/v1beta1"
)

const (
	verificationPolicy    = "imagePullCredentialsVerificationPolicy"
	verificationAllowlist = "preloadedImagesVerificationAllowlist"
)

// parseImageVerification checks the settings that say who may use an image that
// is on the node. It folds the feature gate into the policy, so that the policy
// alone says what is in effect.
func (c *Config) parseImageVerification(r *report) {
	policy := c.ImagePullCredentialsVerificationPolicy
	oneOf(r, verificationPolicy, policy,
		v1beta1.NeverVerify, v1beta1.NeverVerifyPreloadedImages, v1beta1.NeverVerifyAllowlistedImages, v1beta1.AlwaysVerify)

	if len(c.PreloadedImagesVerificationAllowlist) > 0 && policy != v1beta1.NeverVerifyAllowlistedImages {
		r.errorf(verificationAllowlist, "needs %s to be %s", r.describe(verificationPolicy), v1beta1.NeverVerifyAllowlistedImages)
	}
	for i, pattern := range c.PreloadedImagesVerificationAllowlist {
		if err := checkImagePattern(pattern); err != nil {
			r.errorf(indexed(verificationAllowlist, i), "%q %w", pattern, err)
		}
	}

	if c.Enabled(verifyPulledImages) {
		return
	}
	c.ImagePullCredentialsVerificationPolicy = v1beta1.NeverVerify
	if policy != v1beta1.NeverVerify && r.origin(verificationPolicy) != "" {
		r.errorf(verificationPolicy, "%s needs %s to be true", policy, r.describe("featureGates."+string(verifyPulledImages)))
	}
}

// checkImagePattern accepts an image's name without tag or digest, or the start
// of one followed by "/*".
func checkImagePattern(pattern string) error {
	name := pattern
	if prefix, isWildcard := strings.CutSuffix(pattern, "/*"); isWildcard {
		// Any path will do. Without one, a registry's port would read as a tag.
		name = prefix + "/image"
	}
	if strings.Contains(name, "*") {
		return errors.New(`may have a wildcard only as "/*" at its end`)
	}
	parsed, err := reference.ParseNormalizedNamed(name)
	if err != nil {
		return errors.New("is not an image name")
	}
	if !reference.IsNameOnly(parsed) {
		return errors.New("must have no tag or digest")
	}
	return nil
}
