package env

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
)

// apiService, in the default namespace, is given to every pod.
const apiService = "kubernetes"

// serviceVariables returns the variables that tell a pod where Services are.
func serviceVariables(ctx context.Context, objects Objects, pod *v1.Pod) (map[string]string, error) {
	byName := map[string]*v1.Service{}
	collect := func(namespace, only string) error {
		services, err := objects.ListServices(ctx, namespace)
		for _, s := range services {
			if (only == "" || s.Name == only) && s.Spec.ClusterIP != "" && s.Spec.ClusterIP != v1.ClusterIPNone {
				byName[s.Name] = s
			}
		}
		return err
	}
	err := collect(metav1.NamespaceDefault, apiService)
	if err == nil && ptr.Deref(pod.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks) {
		err = collect(pod.Namespace, "")
	}
	// The API server that lists the Services may itself be this static pod.
	if err != nil && !nodekit.IsMirrored(pod) {
		return nil, fmt.Errorf("can't set the variables for Services: %w", err)
	}

	variables := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		addService(variables, byName[name])
	}
	return variables, nil
}

// addService adds Kubernetes's own variables and those of Docker's links.
func addService(variables map[string]string, service *v1.Service) {
	prefix, ip := variableName(service.Name), service.Spec.ClusterIP
	variables[prefix+"_SERVICE_HOST"] = ip
	for i, port := range service.Spec.Ports {
		number := strconv.Itoa(int(port.Port))
		protocol := strings.ToLower(string(cmp.Or(port.Protocol, v1.ProtocolTCP)))
		url := protocol + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			variables[prefix+"_SERVICE_PORT"] = number
			variables[prefix+"_PORT"] = url
		}
		if port.Name != "" {
			variables[prefix+"_SERVICE_PORT_"+variableName(port.Name)] = number
		}
		link := prefix + "_PORT_" + number + "_" + strings.ToUpper(protocol)
		variables[link] = url
		variables[link+"_PROTO"] = protocol
		variables[link+"_PORT"] = number
		variables[link+"_ADDR"] = ip
	}
}

func variableName(name string) string {
	return strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
}
