site_name: regraft
strict: true
use_directory_urls: false
validation:
  links:
    anchors: warn
