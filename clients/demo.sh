#!/bin/sh
# One centre of docker-compose.yml. It follows docs/deployment.md, except that public keys are exchanged
# through /exchange instead of email, and --yes replaces the steward's approval.
set -eu
name=$1 centre_directory=/state/centre

[ -d $centre_directory ] || fedasd centre init $centre_directory --name "$name" --coordinator coordinator:8443
cp "$centre_directory/$name.card" "/exchange/.$name" && mv "/exchange/.$name" "/exchange/$name.card"
until [ -e /data/ready ] && [ -e /exchange/ca.pem ] && [ "$(ls /exchange/*.card | wc -l)" -eq 3 ]; do sleep 1; done
cp /exchange/ca.pem $centre_directory
cp /exchange/*.card $centre_directory/peers

case ${FEDASD_EXACT:-0} in 0 | false | no) exact=false ;; *) exact=true ;; esac
{
  printf 'name = "%s"\ncoordinator = "coordinator:8443"\nallow_exact_sums = %s\n' "$name" $exact
  printf '[data.answers]\npath = "/data/questionnaire.csv"\n'
  for study in $FEDASD_STUDIES; do
    case $study in
      behavioral) data=questionnaire.csv ;;
      facial) data=photos ;;
      merged) data=merged.csv ;;
      *) data=fmri ;;
    esac
    case $exact:$study in  # the settings must equal those in server/demo.sh
      true:*) settings='{}' ;;
      *:abide-differences) settings='{ "privacy.epsilon" = 2, "data.ranges" = { motion = [0, 0.3], age = [0, 50] } }' ;;
      *) settings='{ "privacy.epsilon" = 2 }' ;;
    esac
    printf '[[accept]]\nstudy = "%s"\ndata = "/data/%s"\nset = %s\n' "$study" $data "$settings"
  done
} >$centre_directory/centre.toml
# If the privacy budget is exhausted, the centre still serves and reports the missing approval.
fedasd centre approve $centre_directory --yes || true
exec fedasd centre serve $centre_directory
