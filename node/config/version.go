package config

import (
	"errors"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
)

// versionFlag is --version, which either asks for the version or sets it.
type versionFlag struct {
	print, raw bool
	// claimed outlasts a later --version, which then prints it.
	claimed string
}

func (*versionFlag) Type() string { return "version" }

func (v *versionFlag) String() string { return v.claimed }

func (v *versionFlag) Set(text string) (err error) {
	v.raw = text == "raw"
	v.print = v.raw
	switch {
	case v.raw:
	case strings.HasPrefix(text, "v"):
		v.claimed = text
		_, err = version.ParseSemantic(text)
	default:
		v.print, err = strconv.ParseBool(text)
	}
	if err != nil {
		return errors.New("must be true, false, raw, or a version such as v1.34.3-vendor.1")
	}
	return nil
}

// VersionRequested reports whether --version or --version=raw was given. The caller
// prints its version then, and does not call Load.
func (f *Flags) VersionRequested() bool { return f.version.print }

// RawVersionRequested reports whether that was --version=raw.
func (f *Flags) RawVersionRequested() bool { return f.version.raw }

// KubeletVersion returns what [Config.KubeletVersion] will be.
func (f *Flags) KubeletVersion() string { return f.version.claimed }
