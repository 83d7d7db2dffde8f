package podspec

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// References returns the names of the ConfigMaps and Secrets that a pod's variables,
// projected files and image pulls need.
func References(pod *v1.Pod) (configMaps, secrets sets.Set[string]) {
	configMaps, secrets = sets.New[string](), sets.New[string]()
	for _, secret := range pod.Spec.ImagePullSecrets {
		secrets.Insert(secret.Name)
	}
	for c := range All(pod) {
		for _, from := range c.EnvFrom {
			if from.ConfigMapRef != nil {
				configMaps.Insert(from.ConfigMapRef.Name)
			}
			if from.SecretRef != nil {
				secrets.Insert(from.SecretRef.Name)
			}
		}
		for _, variable := range c.Env {
			switch from := variable.ValueFrom; {
			case from == nil:
			case from.ConfigMapKeyRef != nil:
				configMaps.Insert(from.ConfigMapKeyRef.Name)
			case from.SecretKeyRef != nil:
				secrets.Insert(from.SecretKeyRef.Name)
			}
		}
	}
	for i := range pod.Spec.Volumes {
		switch volume := &pod.Spec.Volumes[i]; {
		case volume.ConfigMap != nil:
			configMaps.Insert(volume.ConfigMap.Name)
		case volume.Secret != nil:
			secrets.Insert(volume.Secret.SecretName)
		case volume.Projected != nil:
			for _, source := range volume.Projected.Sources {
				if source.ConfigMap != nil {
					configMaps.Insert(source.ConfigMap.Name)
				}
				if source.Secret != nil {
					secrets.Insert(source.Secret.Name)
				}
			}
		}
	}
	return configMaps.Delete(""), secrets.Delete("")
}
