package agent

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	apiversion "k8s.io/apimachinery/pkg/version"

	"github.com/nodekit/nodekit/node/config"
)

func printVersion(flags *config.Flags, opts Options) {
	kubeletVersion := cmp.Or(flags.KubeletVersion(), opts.KubeletVersion)
	if flags.RawVersionRequested() {
		fmt.Printf("%#v\n", rawVersion(kubeletVersion))
		return
	}
	fmt.Println(version(opts, kubeletVersion))
}

func version(opts Options, kubeletVersion string) string {
	if build, ok := debug.ReadBuildInfo(); ok && filepath.Base(os.Args[0]) != "kubelet" {
		return fmt.Sprintf("%s %s (Kubernetes %s)", opts.Name, cmp.Or(opts.Version, build.Main.Version), kubeletVersion)
	}
	return "Kubernetes " + kubeletVersion // kubeadm parses this.
}

// rawVersion is what the kubelet prints for --version=raw.
func rawVersion(kubeletVersion string) apiversion.Info {
	info := apiversion.Info{
		GitVersion: kubeletVersion,
		GoVersion:  runtime.Version(),
		Compiler:   runtime.Compiler,
		Platform:   runtime.GOOS + "/" + runtime.GOARCH,
	}
	if parsed, err := utilversion.ParseGeneric(kubeletVersion); err == nil {
		info.Major = strconv.Itoa(int(parsed.Major()))
		info.Minor = strconv.Itoa(int(parsed.Minor()))
	}
	return info
}
