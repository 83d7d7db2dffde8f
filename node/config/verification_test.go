package config

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/kubelet/config/v1beta1"
)

const (
	verificationOff = "featureGates: {KubeletEnsureSecretPulledImages: false}\n"
	withAllowlist   = verificationPolicy + ": NeverVerifyAllowlistedImages\n" + verificationAllowlist + ": "
)

func TestVerificationPolicyInEffect(t *testing.T) {
	for content, want := range map[string]v1beta1.ImagePullCredentialsVerificationPolicy{
		"":                                    v1beta1.NeverVerifyPreloadedImages,
		verificationPolicy + ": AlwaysVerify": v1beta1.AlwaysVerify,
		verificationOff:                       v1beta1.NeverVerify,
		verificationOff + verificationPolicy + ": NeverVerify":    v1beta1.NeverVerify,
		withAllowlist + "[pause, 'example.com:5000/*', a.io/b/*]": v1beta1.NeverVerifyAllowlistedImages,
	} {
		cfg, warnings, err := load(t, files{"main": header + content})
		if err != nil || len(warnings) > 0 {
			t.Fatalf("%s: error %v, warnings %q", content, err, warnings)
		}
		equal(t, content, cfg.ImagePullCredentialsVerificationPolicy, want)
	}
}

func TestBadVerificationSettings(t *testing.T) {
	for content, want := range map[string]string{
		verificationPolicy + ": Always":                         "is not one of",
		verificationOff + verificationPolicy + ": AlwaysVerify": "AlwaysVerify needs featureGates.KubeletEnsureSecretPulledImages (main)",
		verificationAllowlist + ": [pause]":                     "needs " + verificationPolicy,
		withAllowlist + "[pause, 'pause:3']":                    `[1]: "pause:3" must have no tag or digest`,
		withAllowlist + "[a.io/b*]":                             "may have a wildcard only",
		withAllowlist + "[a.io/*/b]":                            "may have a wildcard only",
		withAllowlist + "[/*]":                                  "is not an image name",
		withAllowlist + "[' pause']":                            "is not an image name",
		withAllowlist + "['']":                                  "is not an image name",
	} {
		if _, _, err := load(t, files{"main": header + content}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", content, err, want)
		}
	}
}
